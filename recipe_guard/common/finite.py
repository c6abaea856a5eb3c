"""Finding values that are not finite."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def non_finite_names(tensors: Mapping[str, Any]) -> list[str]:
    return [name for name, value in tensors.items() if not is_finite(value)]


def is_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.is_floating_point() or bool(value.isfinite().all())
    if isinstance(value, Mapping):
        value = list(value.values())
    return all(map(is_finite, value)) if isinstance(value, list | tuple) else True
