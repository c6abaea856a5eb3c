"""Which epochs of an experiment are kept, and how many of them dev chose to average. Imports no torch."""

from collections.abc import Mapping
from pathlib import Path

from recipe_guard.common.files import numbered, read_json, write_json

_FILE = "averaging.json"


def record_choice(exp_dir: Path, epoch: int, count: int, dev_errors: Mapping[int, Mapping[str, float]]) -> None:
    tried = [{"avg": avg, **percent} for avg, percent in dev_errors.items()]
    write_json(exp_dir / _FILE, {"epoch": epoch, "avg": count, "dev": tried})


def forget_choice(exp_dir: Path) -> None:
    """When training goes on."""
    (exp_dir / _FILE).unlink(missing_ok=True)


def chosen_count(exp_dir: Path, epoch: int) -> int | None:
    """Of the epochs that end with `epoch`. None if no choice was made, or the user has removed one of them."""
    if not (exp_dir / _FILE).exists() or (choice := read_json(exp_dir / _FILE))["epoch"] != epoch:
        return None
    count, epochs = int(choice["avg"]), numbered(exp_dir, "epoch")
    return count if all(epoch - back in epochs for back in range(count)) else None


def remove_old_checkpoints(exp_dir: Path, kind: str, keep: int | None) -> None:
    """`kind` is epoch or checkpoint."""
    for path in list(numbered(exp_dir, kind).values())[:-keep] if keep else ():
        path.unlink()
