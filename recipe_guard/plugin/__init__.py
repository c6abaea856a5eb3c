"""Attaches the guards to an unmodified icefall script. All that this package knows about icefall is in here."""
