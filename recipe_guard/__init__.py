"""Guards for training speech recognisers.

The public API is the names below and `recipe_guard.losses.builtin`. Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from recipe_guard.common.errors import RecipeError, TrainingStopped
from recipe_guard.common.version import __version__ as __version__

if TYPE_CHECKING:
    from recipe_guard.common.faults import Fault
    from recipe_guard.deploy.recognizer import Recognizer
    from recipe_guard.deploy.stream import Stream, TranscriptSoFar
    from recipe_guard.deploy.transcript import Transcript, Word
    from recipe_guard.guards.batch_checks import GuardedDataset
    from recipe_guard.guards.guard import Guard
    from recipe_guard.guards.policy import Policy
    from recipe_guard.loading.shar_loader import forbid_lazy_indexing, shar_loader

__all__ = [
    "Fault",
    "Guard",
    "GuardedDataset",
    "Policy",
    "RecipeError",
    "Recognizer",
    "Stream",
    "TrainingStopped",
    "Transcript",
    "TranscriptSoFar",
    "Word",
    "forbid_lazy_indexing",
    "shar_loader",
]

# Loaded on first use: they need torch, which takes seconds to import.
_HOMES = {
    "Fault": "common.faults",
    "Guard": "guards.guard",
    "GuardedDataset": "guards.batch_checks",
    "Policy": "guards.policy",
    "Recognizer": "deploy.recognizer",
    "Stream": "deploy.stream",
    "Transcript": "deploy.transcript",
    "TranscriptSoFar": "deploy.stream",
    "Word": "deploy.transcript",
    "forbid_lazy_indexing": "loading.shar_loader",
    "shar_loader": "loading.shar_loader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
