"""Putting a trained model of either kind to use. Private, but for `Recognizer`."""
