"""The forms that a corpus may come in, each read as the same `Utterance`."""
