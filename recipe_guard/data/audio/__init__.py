"""Finding and decoding audio, and computing its features."""
