"""Choosing between k2 and the built-in code."""

import importlib
import logging
from types import ModuleType

from recipe_guard.common.errors import UsageError

log = logging.getLogger(__name__)


def import_k2(backend: str) -> ModuleType | None:
    """k2, if `backend` (auto, k2 or builtin) and the environment allow it."""
    if backend == "builtin":
        return None
    try:
        return importlib.import_module("k2")
    except (ImportError, OSError) as error:
        if backend == "k2":
            raise UsageError(
                f"--backend k2, but k2 does not import: {error}. "
                "`recipe-guard doctor` says how to install it. Or use --backend builtin."
            ) from None
        if getattr(error, "name", None) != "k2":
            log.warning(f"k2 is installed but does not import, so it is not used: {error}")
        return None


def transducer_loss_backend(backend: str, device_type: str) -> ModuleType:
    """The module that supplies the four pruned-loss functions."""
    k2 = import_k2(backend)
    if k2 and device_type == "cuda" and not k2.with_cuda:
        if backend == "k2":
            raise UsageError("--backend k2, but this k2 was built without CUDA. Use --backend builtin.")
        log.warning("This k2 was built without CUDA, so it is not used.")
        k2 = None
    log.info(f"Transducer loss: {'k2' if k2 else 'builtin'}")
    return k2 or importlib.import_module("recipe_guard.losses.builtin")
