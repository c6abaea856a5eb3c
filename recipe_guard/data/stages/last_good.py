"""Keeping the last good preparation until a new one has got as far, and going back to it if the new one fails.

Every file is replaced and never rewritten, so a hard link keeps its old content at no cost.
"""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import changing, read_json, write_json
from recipe_guard.data.layout import DataDir
from recipe_guard.data.stages.stamp import STAGES, stamp_path, stamps

log = logging.getLogger(__name__)


def _kept(data: DataDir) -> DataDir:
    return DataDir(data.state / "last_good")


def _record(data: DataDir) -> Path:
    """Names the stage with which the new preparation began, and the last that the kept one had passed."""
    return _kept(data).root / "stages.json"


def _undone(data: DataDir) -> Path:
    return data.state / "undone.json"


def is_kept(data: DataDir) -> bool:
    return _record(data).exists()


def _files(data: DataDir) -> set[Path]:
    """All that the finished stages made, but for decoded audio, whose name changes with its content."""
    found = stamps(data)
    paths = {data.root / name for stamp in found.values() for name in stamp.outputs}
    aliases = (
        link for link in data.root.glob("lang_*") if link.is_symlink() and link.readlink().name == data.lang.name
    )
    return {*(p for p in paths if p.parent != data.decoded_audio), *(stamp_path(data, s) for s in found), *aliases}


def keep(data: DataDir, stage: str) -> None:
    """Call this before `stage` replaces anything."""
    passed = [name for name, stamp in stamps(data).items() if stamp.within_budget]
    if is_kept(data):
        record = read_json(_record(data))
        write_json(_record(data), record | {"first": min(record["first"], stage, key=STAGES.index)})
    elif stage in passed:
        shutil.rmtree(_kept(data).root, ignore_errors=True)
        for path in filter(os.path.lexists, _files(data)):
            (copy := _kept(data).root / path.relative_to(data.root)).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, copy, follow_symlinks=False)
            except OSError:  # a file system without hard links. Archives are too large to copy, and seldom replaced
                if path.parent != data.features:
                    shutil.copy2(path, copy, follow_symlinks=False)
        write_json(_record(data), {"first": stage, "last": passed[-1]})


def release(data: DataDir, stage: str) -> None:
    """Call this when `stage` has succeeded."""
    if _undone(data).exists() and read_json(_undone(data))["stage"] == stage:
        _undone(data).unlink()
        shutil.rmtree(data.failed_ledgers, ignore_errors=True)
    if is_kept(data) and STAGES.index(stage) >= STAGES.index(read_json(_record(data))["last"]):
        _record(data).unlink()
        shutil.rmtree(_kept(data).root)


def undone_stage(data: DataDir) -> str | None:
    """The stage to run again first. Those after it would take the kept results for the new ones."""
    return str(read_json(_undone(data))["stage"]) if _undone(data).exists() else None


@contextmanager
def restored_on_failure(data: DataDir) -> Iterator[None]:
    """An interrupted run has not failed: the next one carries on from it."""
    try:
        yield
    except Exception:
        if is_kept(data):
            with suppress(RecipeError, OSError), changing(data.root):  # the first error is the one to tell
                _restore(data)
        raise


def _restore(data: DataDir) -> None:
    kept, first = _kept(data), read_json(_record(data))["first"]
    wanted = {path.relative_to(kept.root) for path in _files(kept) if os.path.lexists(path)}
    for path in _files(data):
        if path.parent != data.features and path.relative_to(data.root) not in wanted:
            path.unlink(missing_ok=True)
    for name in wanted:
        (data.root / name).parent.mkdir(parents=True, exist_ok=True)
        (kept.root / name).replace(data.root / name)
    shutil.rmtree(kept.root)
    write_json(_undone(data), {"stage": first})
    log.warning(
        f"This preparation failed, so {data.root} holds the one before it again. "
        f"Once the cause is mended, prepare from stage {STAGES.index(first)} ({first}) on."
    )
