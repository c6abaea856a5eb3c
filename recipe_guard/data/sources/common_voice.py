"""Common Voice's tables, and any other table of audio files and their transcripts."""

from pathlib import Path

from recipe_guard.data.sources.listings import FieldNames, table_utterances
from recipe_guard.data.sources.utterance import Utterance

FIELDS = FieldNames(
    audio=("path", "file_name", "wav_filename", "filename", "audio_file", "audio"),
    text=("sentence", "transcription", "text", "transcript"),
)


def read_table(path: Path, folder: Path) -> list[Utterance]:
    """All tables of a language share the folder `clips`, so a clip that this one does not name is no fault."""
    roots = [folder / "clips", folder] if (folder / "clips").is_dir() else [folder]
    return table_utterances(path, FIELDS, roots)
