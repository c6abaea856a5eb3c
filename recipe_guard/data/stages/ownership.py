"""Telling what preparation made from what the user keeps in the same folder."""

from collections.abc import Iterable
from pathlib import Path

from recipe_guard.common.console import some
from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import read_json, write_json
from recipe_guard.data.layout import DataDir


def _claimed(data: DataDir) -> set[str]:
    record = data.state / "claimed.json"
    return set(read_json(record)["paths"]) if record.exists() else set()


def refuse_theirs(data: DataDir, paths: Iterable[Path]) -> None:
    ours = _claimed(data)
    if theirs := [str(path) for path in paths if path.exists() and str(path.relative_to(data.root)) not in ours]:
        raise UsageError(f"Preparation would write over {some(theirs)}, which it did not make. Use another --data-dir.")


def claim(data: DataDir, paths: list[Path]) -> None:
    """Call this before writing to the files or folders."""
    refuse_theirs(data, paths)
    if new := {str(path.relative_to(data.root)) for path in paths} - (ours := _claimed(data)):
        write_json(data.state / "claimed.json", {"paths": sorted(ours | new)})


def refuse_as_inputs(data: DataDir, sources: Iterable[Path]) -> None:
    ours = {(data.root / name).resolve() for name in _claimed(data)}
    for source in sources:
        if not ours.isdisjoint([source.resolve(), *source.resolve().parents]):
            raise UsageError(f"{source} is an input, and preparation would write over it. Use another --data-dir.")
