"""Hugging Face audio folders."""

import os
from pathlib import Path

from recipe_guard.data.sources.audio_files import files_under, is_audio, without_transcripts
from recipe_guard.data.sources.listings import FieldNames, table_utterances
from recipe_guard.data.sources.utterance import Utterance

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
FIELDS = FieldNames(
    audio=("file_name", "audio_file_name", "audio", "path", "filename"),
    text=("transcription", "sentence", "text", "transcript", "normalized_text"),
)


def read_audio_folder(metadata: Path, folder: Path) -> list[Utterance]:
    """File names start from `folder`."""
    return with_unlisted_audio(table_utterances(metadata, FIELDS, [folder]), metadata)


def with_unlisted_audio(utterances: list[Utterance], metadata: Path) -> list[Utterance]:
    """A file named `metadata` speaks for all the audio under its folder. One named after a split does not."""
    if metadata.name not in METADATA_NAMES:
        return utterances
    listed = {os.path.realpath(one.audio.path) for one in utterances if one.audio and one.audio.versions}
    unlisted = [f for f in files_under(metadata.parent) if is_audio(f) and os.path.realpath(f) not in listed]
    taken = [utterance.id for utterance in utterances]
    return [*utterances, *without_transcripts(unlisted, metadata.parent, taken, f"Add a row to {metadata.name}")]
