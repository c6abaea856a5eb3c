"""What a recipe asks about the GPU's memory, and what it hides about it."""

import logging
import sys
from typing import Any

import torch
from torch import Tensor

from recipe_guard.plugin.script.patching import Script
from recipe_guard.runtime.failures import is_out_of_memory
from recipe_guard.runtime.replacement import Function


def memory_allocated(device: Any = None) -> int:
    """Every Balancer asks in every step. torch's own first flattens and sorts all of the allocator's statistics."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    return statistics["allocated_bytes"]["all"]["current"] if statistics else 0


def allocated_trial(function: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return [torch.tensor(function(), dtype=torch.float64)]


def raise_swallowed_ooms(script: Script) -> None:
    """A stock Balancer or Whiten catches every error of its backward pass, logs it and goes on.

    The replacements catch nothing. For one that is left alone, the call that would log an OOM raises it again.
    """

    def raise_if_oom(record: logging.LogRecord) -> bool:
        error = sys.exception()
        if error and record.funcName == "backward" and is_out_of_memory(error) and script.owns(record.pathname):
            raise error
        return True

    logging.root.addFilter(raise_if_oom)
