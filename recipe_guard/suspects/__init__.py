"""Ranking training utterances by how badly the model fits their transcripts. Private."""
