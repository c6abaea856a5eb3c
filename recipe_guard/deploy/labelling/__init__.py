"""`recipe-guard label`: training data from recordings that nobody has transcribed."""
