"""Checkpoints that appear whole, and never with a weight that is not finite."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from recipe_guard.common.errors import ModelFailed
from recipe_guard.common.files import atomic
from recipe_guard.common.finite import non_finite_names


def save_whole(checkpoint: Mapping[str, Any], path: Path, save: Callable[[Any, Any], None]) -> None:
    """`save` is torch's."""
    with atomic(path) as scratch, scratch.open("wb") as file:  # by name, a full disk would be no OSError
        try:
            save(checkpoint, file)
        except RuntimeError as error:  # closing the archive fails too, and hides the cause
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def require_finite(checkpoint: Mapping[str, Any], path: Path) -> None:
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
