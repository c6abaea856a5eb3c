"""Telling kinds of failure apart, and saving what can be saved of a batch. torch and k2 raise RuntimeError for all."""

import gc
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from recipe_guard.common.errors import first_line

Item = TypeVar("Item")
Result = TypeVar("Result")

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "could not create a primitive$",  # oneDNN. With "descriptor" after it, the shapes are at fault
    "cublas_status_alloc_failed",
    "cudnn_status_alloc_failed",
    "cudnn_status_internal_error_device_allocation_failed",
    "cudnn_status_internal_error_host_allocation_failed",
    "cublas_status_not_initialized",  # cuBLAS found no room for its handle
    # These too mean that the batch is too large, and leave CUDA usable.
    "unable to find a valid cudnn algorithm",
    "unable to find an engine",
    "32-bit index",
    "32bitindexmath",
    "invalid configuration argument",
)
# After one of these, every later CUDA call in the process fails too.
_STICKY = ("cuda error", "device-side assert", "illegal memory access", "cudnn_status_execution_failed")


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error).lower()
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(re.search(sign, message) for sign in _OUT_OF_MEMORY)
    )


def is_fatal(error: BaseException) -> bool:
    message = str(error).lower()
    return not is_out_of_memory(error) and any(sign in message for sign in _STICKY)


def describe(error: BaseException) -> str:
    """One line. A bare assertion has no message, so show the statement."""
    frames = traceback.extract_tb(error.__traceback__)
    message = first_line(error)[:200] if str(error).strip() or not frames else frames[-1].line
    return f"{type(error).__name__}: {message}"


def release_memory() -> None:
    gc.collect()
    empty_cache()


def empty_cache() -> None:
    """NCCL and cuBLAS allocate outside torch's cache, and find no room if that holds the whole card."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def in_halves(
    work: Callable[[Sequence[Item]], Result],
    items: Sequence[Item],
    may_retry: Callable[[Exception], bool] = lambda error: True,
) -> Iterator[tuple[Sequence[Item], Result | Exception]]:
    """Halve `items` until `work` succeeds. Yields each part in order with its result, or a lone item with its error."""
    outcome: Result | Exception
    try:
        outcome = work(items)
    except Exception as error:
        if is_fatal(error) or not may_retry(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold the activations
        outcome = error
        release_memory()
    if isinstance(outcome, Exception) and (middle := len(items) // 2):
        yield from in_halves(work, items[:middle], may_retry)
        yield from in_halves(work, items[middle:], may_retry)
    else:
        yield items, outcome
