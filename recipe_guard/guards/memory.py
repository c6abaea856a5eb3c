"""Finding out before the first step whether batches fit in memory."""

import traceback
from collections.abc import Callable

import torch

from recipe_guard.common.batch import Batch
from recipe_guard.guards.model_state import undisturbed
from recipe_guard.guards.passes import Passes
from recipe_guard.runtime.devices import device_of
from recipe_guard.runtime.failures import is_fatal, is_out_of_memory, release_memory

_OPTIMIZER_COPIES = 2  # Adam and its relatives keep two numbers for each weight
_FIRST_TRY = 32
_CLOSE_ENOUGH = 0.05


def fits(passes: Passes, optimizer: torch.optim.Optimizer, batch: Batch, spare_bytes: int = 0) -> bool:
    """Whether a training step on the batch leaves `spare_bytes` free. Changes nothing in the model."""
    if not optimizer.state:  # it allocates at its first step
        spare_bytes += _OPTIMIZER_COPIES * sum(p.numel() * p.element_size() for p in passes.parameters)
    with undisturbed(passes.model, training=True):
        passes.begin_step()
        try:
            _run_beside_ballast(passes, batch, spare_bytes)
            return True
        except Exception as error:
            if is_fatal(error):
                raise
            traceback.clear_frames(error.__traceback__)
            if not is_out_of_memory(error):
                return True  # not a matter of memory; the step that meets it will find the cause
    release_memory()
    return False


def _run_beside_ballast(passes: Passes, batch: Batch, num_bytes: int) -> None:
    ballast = torch.empty(num_bytes, dtype=torch.uint8, device=device_of(passes.model))
    passes.run_whole(batch, 1.0, {})
    del ballast


def largest_that_fits(does_fit: Callable[[int], bool], most: int) -> int:
    """Search 1 to `most` to within a few percent. Returns 0 if even 1 does not fit."""
    good, bad = 0, min(most, _FIRST_TRY)
    while does_fit(bad):  # upwards: `most` may be thousands of times too large
        if bad == most:
            return most
        good, bad = bad, min(2 * bad, most)
    while bad - good > max(1, _CLOSE_ENOUGH * good):
        middle = (good + bad) // 2
        good, bad = (middle, bad) if does_fit(middle) else (good, middle)
    return good
