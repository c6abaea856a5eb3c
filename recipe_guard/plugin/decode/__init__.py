"""The guards around a decoding script."""
