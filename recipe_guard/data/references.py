"""`DATA/references/<split>.jsonl`: every utterance that a score must cover, even those that preparation lost."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from recipe_guard.common.files import FORMAT_VERSION, Json, digest, read_prepared_rows, write_jsonl


class Reference(NamedTuple):
    id: str
    text: str
    speaker: str


def write_references(path: Path, references: Iterable[Reference]) -> None:
    write_jsonl(path, (reference._asdict() | {"format_version": FORMAT_VERSION} for reference in references))


def read_references(path: Path) -> dict[str, Reference]:
    """By id."""
    return {reference.id: reference for reference in read_prepared_rows(path, _parse)}


def fingerprint(references: Iterable[Reference]) -> str:
    return digest(sorted((reference.id, reference.text.split()) for reference in references))


def _parse(row: Json) -> Reference:
    return Reference(row["id"], row["text"], row["speaker"])
