"""A search keeps its books in many operations on small arrays, written so that both NumPy and torch can run them.

On a GPU they are tensors, which stay there. On a CPU they are NumPy's, which starts an operation several times sooner.
"""

from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = Any


def library_for(device: torch.device) -> ModuleType:
    return np if device.type == "cpu" else torch


def library_of(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else torch


def as_array(tensor: Tensor) -> Array:
    """Without a copy, as is `torch.as_tensor` for the way back."""
    return tensor.numpy() if library_for(tensor.device) is np else tensor


def to_host(array: Array) -> NDArray[Any]:
    """This waits for the device."""
    return torch.as_tensor(array).cpu().numpy()


def top(array: Array, count: int) -> tuple[Array, Array]:
    """The highest values along the last axis, falling, and their places."""
    values, places = torch.as_tensor(array).topk(count)
    return as_array(values), as_array(places)
