"""Putting an export in place only once it has been checked. The folder may hold other files, which stay."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import locked
from recipe_guard.deploy.export.record import FAILED_FOLDER, RECORD_FILE
from recipe_guard.deploy.export.variants import MODEL_FILES

_STAGING = ".partial-export"


@contextmanager
def staging(out_dir: Path) -> Iterator[Path]:
    """An empty folder in which to build an export."""
    scratch = out_dir / _STAGING
    if not (scratch / RECORD_FILE).exists():  # with it, a run was killed while it moved its files
        for folder in (out_dir, out_dir / FAILED_FOLDER):
            _require_ours(folder)
    with locked(out_dir):
        if (scratch / RECORD_FILE).exists():
            for folder in (out_dir, out_dir / FAILED_FOLDER):
                if not (folder / RECORD_FILE).exists():
                    _clear(folder)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            if not (scratch / RECORD_FILE).exists():
                shutil.rmtree(scratch)


def publish(scratch: Path, has_failed: bool) -> Path:
    """export.json goes first and comes last, so that it never vouches for other files than its own."""
    failed = scratch.parent / FAILED_FOLDER
    target = failed if has_failed else scratch.parent
    _clear(failed)
    _clear(target)
    target.mkdir(exist_ok=True)
    for name in (*MODEL_FILES, RECORD_FILE):
        if (scratch / name).exists():
            (scratch / name).replace(target / name)
    with suppress(OSError):  # unless it is empty
        failed.rmdir()
    return target


def _clear(folder: Path) -> None:
    for name in (RECORD_FILE, *MODEL_FILES):
        (folder / name).unlink(missing_ok=True)


def _require_ours(folder: Path) -> None:
    in_the_way = [folder / name for name in MODEL_FILES if (folder / name).exists()]
    if in_the_way and not (folder / RECORD_FILE).exists():
        raise UsageError(
            f"{in_the_way[0]} would be written over, and it has no {RECORD_FILE} of an earlier export beside it. "
            "Move it away, or use another --out-dir."
        )
