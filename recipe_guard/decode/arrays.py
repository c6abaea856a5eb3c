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

_MOST_TO_PICK_ONE_BY_ONE = 8  # argmax is vectorised on a CPU, and topk is not


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def library_of(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else torch


def as_array(tensor: Tensor) -> Array:
    """Without a copy, as is the way back."""
    return tensor.numpy() if is_on_host(tensor) else tensor


def as_tensor(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def to_host(array: Array) -> NDArray[Any]:
    """This waits for the device."""
    return as_tensor(array).cpu().numpy()


def top(array: Array, count: int) -> tuple[Array, Array]:
    """The highest values along the last axis, falling, and their places."""
    values, places = as_tensor(array).topk(count)
    return as_array(values), as_array(places)


def take_top(matrix: Array, count: int) -> tuple[Array, Array]:
    """As `top`, but it may spoil the matrix."""
    if library_of(matrix) is torch or count > _MOST_TO_PICK_ONE_BY_ONE:
        return top(matrix, count)
    rows, values, places = np.arange(len(matrix)), [], []
    for _ in range(count):
        places.append(best := matrix.argmax(1))
        values.append(matrix[rows, best])
        matrix[rows, best] = -np.inf
    return np.array(values).T, np.array(places).T
