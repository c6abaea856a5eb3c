"""Making a script's checkpoints appear whole, and never with a weight that is not finite."""

import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from recipe_guard.common.files import atomic
from recipe_guard.guards.finite_checkpoint import require_finite, save_whole
from recipe_guard.plugin.script.patching import Script


def guard_checkpoints(
    script: Script, before_saving: Callable[[dict[str, Any]], None], after_saving: Callable[[], None]
) -> None:
    """Scripts save by several routes, all of which end in `torch.save`."""
    save = torch.save

    @functools.wraps(save)
    def guarded_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(f, str | os.PathLike) or not (isinstance(obj, dict) and "model" in obj):
            save(obj, f, *args, **kwargs)
            return
        if not (path := Path(f)).name.startswith("bad-model"):  # icefall saves those to be examined
            require_finite(obj, path)
        before_saving(obj)
        save_whole(obj, path, lambda checkpoint, file: save(checkpoint, file, *args, **kwargs))
        after_saving()

    def copy_whole(src: str | Path, dst: str | Path) -> None:
        with atomic(Path(dst)) as scratch:
            shutil.copyfile(src, scratch)

    torch.save = guarded_save
    script.replace(shutil.copyfile, copy_whole)
