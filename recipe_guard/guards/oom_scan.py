"""Finding out before the first step whether batches fit in memory, and how large they can be."""

import logging
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.common.history import Scanned
from recipe_guard.experiment.folder import CachedResult, Experiment
from recipe_guard.guards.guarded_step import GuardedStep
from recipe_guard.guards.model_state import undisturbed
from recipe_guard.runtime.devices import device_of
from recipe_guard.runtime.failures import empty_cache, is_fatal, is_out_of_memory, release_memory

log = logging.getLogger(__name__)

_OPTIMIZER_COPIES = 2  # Adam and its relatives keep two numbers for each weight
_FIRST_TRY = 32
_CLOSE_ENOUGH = 0.05


@dataclass(frozen=True)
class WorstBatch:
    utterances: int
    seconds: float  # of the longest
    of_size: Callable[[int], Batch]  # the batch, cut down to so many utterances


class OomScan:
    """Changes nothing in the model."""

    def __init__(self, step: GuardedStep, optimizer: Any) -> None:
        self._step, self._passes, self._optimizer = step, step.passes, optimizer
        self._remembered: CachedResult | None = None
        self._known_to_fit: list[list[int]] = []

    def remember_in(self, exp_dir: Path, settings: object) -> None:
        """From here on, try no batch that an earlier start has seen fit. `settings` is all else that takes memory."""
        device, shapes = device_of(self._step.model), [tuple(each.shape) for each in self._passes.parameters]
        card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        machine = torch.__version__, card and (card.name, card.total_memory), self._step.rules.ranks.rank
        self._remembered = Experiment(exp_dir).cache("oom-scan", settings, shapes, machine)
        self._known_to_fit = self._remembered.get() or []

    def fits(self, batch: Batch, spare_bytes: int = 0) -> bool:
        """Whether a training step on the batch leaves `spare_bytes` free."""
        letters = max(len(text or "") for text in batch["supervisions"]["text"])
        demand = [*batch["inputs"].shape[:2], letters, spare_bytes]
        if any(all(map(operator.le, demand, known)) for known in self._known_to_fit):
            return True
        if not self._optimizer.state:  # it allocates at its first step
            learning = (p for p in self._passes.parameters if p.requires_grad)
            spare_bytes += _OPTIMIZER_COPIES * sum(p.numel() * p.element_size() for p in learning)
        with undisturbed(self._step.model, training=True):
            self._passes.begin_step()
            try:
                self._run_beside_ballast(batch, spare_bytes)
                if self._remembered:
                    self._known_to_fit.append(demand)
                    self._remembered.put(self._known_to_fit)
                return True
            except Exception as error:
                if is_fatal(error):
                    raise
                traceback.clear_frames(error.__traceback__)
                if not is_out_of_memory(error):
                    return True  # not a matter of memory; the step that meets it will find the cause
        release_memory()
        return False

    def learn_splits(self, worst_batches: Iterable[Batch]) -> bool:
        """Whether all fit. Those that do not, and their like, will be split beforehand."""
        too_big, all_fit = [], True
        for batch in worst_batches:
            valid = self._step.checks(batch)[0]
            while valid is not None and not self.fits(valid):
                all_fit = False
                if batches.size(valid) == 1:
                    break
                too_big.append(tuple(valid["inputs"].shape[:2]))
                valid = max(batches.halves(valid), key=lambda half: half["inputs"].numel())
        empty_cache()
        self._passes.too_big += too_big
        self._step.rules.events.write_splits(too_big)
        self._step.rules.totals.counts.splits += len(too_big)
        return all_fit

    def largest(self, worst: WorstBatch, spare_bytes: int) -> Scanned:
        fitting = largest_that_fits(lambda count: self.fits(worst.of_size(count), spare_bytes), worst.utterances)
        empty_cache()
        return Scanned(worst.seconds, worst.utterances, fitting)

    def check(self, worst_batches: Iterable[WorstBatch], spare_bytes: int, max_duration: float) -> list[Scanned]:
        """Batches that do not fit will be run in pieces, which works but wastes time. So name a size that fits."""
        results = [
            Scanned(worst.seconds, worst.utterances, worst.utterances)
            if self.learn_splits([worst.of_size(worst.utterances)])
            else self.largest(worst, spare_bytes)
            for worst in worst_batches
        ]
        if not all(result.fits for result in results):
            log.warning(
                "OOM scan: the largest batches of an epoch do not fit in memory. They will be split, which wastes "
                f"time. --max-duration {fitting_duration(results, max_duration)} would fit."
            )
        elif results:
            log.info("OOM scan: the largest batches of an epoch fit in memory.")
        return results

    def _run_beside_ballast(self, batch: Batch, num_bytes: int) -> None:
        ballast = torch.empty(num_bytes, dtype=torch.uint8, device=device_of(self._step.model))
        with _balancers_acting(self._step.model):
            self._passes.run_whole(batch, 1.0, {})
        del ballast


@contextmanager
def _balancers_acting(model: nn.Module) -> Iterator[None]:
    """A Zipformer's Balancer skips its turn while memory is fuller than usual, as it is all through a scan.

    In training they act, and early on they add a tenth to the activations.
    """
    cutoffs = [(module, module.mem_cutoff) for module in model.modules() if hasattr(module, "mem_cutoff")]
    for module, _ in cutoffs:
        vars(module)["mem_cutoff"] = lambda allocated: False
    try:
        yield
    finally:
        for module, cutoff in cutoffs:
            vars(module)["mem_cutoff"] = cutoff


def fitting_duration(results: Sequence[Scanned], max_duration: float) -> int:
    """lhotse's batches can overshoot `max_duration`, and would overshoot a smaller one by the same share."""
    too_big = [each for each in results if not each.fits]
    seconds = [(each.fitting or 1) * min(each.seconds, max_duration / each.utterances) for each in too_big]
    return max(int(min(seconds, default=max_duration)), 1)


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
