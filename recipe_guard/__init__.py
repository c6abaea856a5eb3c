"""Guards for training speech recognisers.

The public API is the names below and `recipe_guard.losses.builtin`. Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from recipe_guard.errors import TrainingStopped

if TYPE_CHECKING:
    from recipe_guard.data.shar.indexing import forbid_lazy_indexing
    from recipe_guard.data.shar.loader import shar_loader
    from recipe_guard.guards.batch import Fault
    from recipe_guard.guards.dataset import GuardedDataset
    from recipe_guard.guards.guard import Guard
    from recipe_guard.guards.policy import Policy

__version__ = "0.1.0"
__all__ = ["Fault", "Guard", "GuardedDataset", "Policy", "TrainingStopped", "forbid_lazy_indexing", "shar_loader"]

# Loaded on first use: they need torch, which takes seconds to import.
_HOMES = {
    "Fault": "guards.batch",
    "Guard": "guards.guard",
    "GuardedDataset": "guards.dataset",
    "Policy": "guards.policy",
    "forbid_lazy_indexing": "data.shar.indexing",
    "shar_loader": "data.shar.loader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
