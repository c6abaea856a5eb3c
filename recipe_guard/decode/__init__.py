"""Searches, decoding that covers the whole test set, and scoring. Private."""
