"""lhotse Shar: a corpus in numbered shards, which are read from front to back."""
