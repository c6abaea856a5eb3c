"""The loops that the loss spends its time in, written three times: in numba, in Triton, and in plain torch."""

import functools
import importlib
import logging

import torch
from torch import Tensor

from recipe_guard.common.errors import first_line
from recipe_guard.losses.kernels import reference
from recipe_guard.losses.kernels.interface import Kernels
from recipe_guard.losses.kernels.self_check import check_against_reference
from recipe_guard.runtime.failures import is_fatal, is_out_of_memory

log = logging.getLogger(__name__)

_DEVICE_TYPES = ("cpu", "cuda")  # each has a module of that name
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def kernels_for(scores: Tensor) -> Kernels:
    """The compiled kernels for this tensor if there are any and they work here, else the reference."""
    return _checked_kernels(scores.device, scores.dtype)


@functools.cache
def _checked_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type not in _DEVICE_TYPES or dtype not in _DTYPES:
        return reference
    try:
        kernels = importlib.import_module(f"{__name__}.{device.type}")
        check_against_reference(kernels, device, dtype)
    except Exception as error:
        if is_out_of_memory(error) or is_fatal(error):
            raise  # the first says nothing about the kernels, and after the second the device is lost
        log.warning(
            f"The transducer loss cannot use its compiled kernels for {dtype} on {device}, so it runs in plain torch, "
            f"which is slower and needs more memory. {type(error).__name__}: {first_line(error)}"
        )
        return reference
    return kernels
