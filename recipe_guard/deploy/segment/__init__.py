"""Cutting long recordings with plain transcripts into short utterances."""
