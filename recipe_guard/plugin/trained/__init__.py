"""Rebuilding the model of an icefall recipe from its experiment folder."""
