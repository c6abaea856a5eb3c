"""What training and decoding scripts have in common: importing one, and getting between it and its data."""
