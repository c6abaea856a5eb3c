"""Making a script's checkpoints appear whole, and never with a weight that is not finite."""

import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recipe_guard.common.errors import ModelFailed
from recipe_guard.common.files import atomic
from recipe_guard.common.finite import non_finite_names
from recipe_guard.plugin.script.patching import Script


def guard_checkpoints(script: Script, after_saving: Callable[[], None]) -> None:
    """Scripts save by several routes, all of which end in `torch.save`."""
    save = torch.save

    @functools.wraps(save)
    def save_whole(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(f, str | os.PathLike) or not (isinstance(obj, dict) and "model" in obj):
            save(obj, f, *args, **kwargs)
            return
        if not (path := Path(f)).name.startswith("bad-model"):  # icefall saves those to be examined
            _require_finite(obj, path)
        with atomic(path) as scratch, scratch.open("wb") as file:  # by name, a full disk would be no OSError
            save(obj, file, *args, **kwargs)
        after_saving()

    def copy_whole(src: str | Path, dst: str | Path) -> None:
        with atomic(Path(dst)) as scratch:
            shutil.copyfile(src, scratch)

    torch.save = save_whole
    script.replace(shutil.copyfile, copy_whole)


def _require_finite(checkpoint: dict[str, Any], path: Path) -> None:
    weights = {
        name: tensor
        for part in ("model_avg", "model")
        for name, tensor in (checkpoint.get(part) or {}).items()
        if not _is_mask(tensor)
    }
    if names := non_finite_names(weights | {"the optimizer's state": checkpoint.get("optimizer")}):
        raise ModelFailed(
            f"{path} was not written: the model diverged, and {names[0]} is not finite. Lower the learning rate, "
            "and resume from the checkpoint before."
        )


def _is_mask(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and bool(((tensor == 0) | tensor.isneginf()).all())
