"""Writing a Kaldi data directory."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from recipe_guard.common.files import write_lines


def write_kaldi_dir(folder: Path, files: Mapping[str, Iterable[tuple[str, object]]]) -> None:
    for name, entries in files.items():
        write_lines(folder / name, (f"{key} {value}".rstrip() for key, value in entries))
