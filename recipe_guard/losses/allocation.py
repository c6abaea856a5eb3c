"""Memory for the tensors that are as large as the logits."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGES_FROM = 4 << 20  # bytes; numpy's own threshold
_ALIGNMENT = 64  # bytes, as in torch; MKL's rounding can depend on it


def large_empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """Like `like.new_empty(shape)`.

    On a CPU, the first touch of fresh 4 kB pages costs more than the arithmetic that fills them. numpy asks Linux
    for huge pages, and torch does not.
    """
    num_bytes = math.prod(shape) * like.element_size()
    if like.device.type != "cpu" or num_bytes < _HUGE_PAGES_FROM:
        return like.new_empty(shape)
    memory = np.empty(num_bytes + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:num_bytes]
    # Detached, or autograd would take it for a view and forbid changing it in place.
    return torch.from_numpy(aligned).view(like.dtype).view(*shape).detach()
