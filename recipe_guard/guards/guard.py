"""The guard around a training step."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_guard.common.batch import Batch
from recipe_guard.common.budget import Amount
from recipe_guard.common.faults import Fault
from recipe_guard.guards import memory
from recipe_guard.guards.examiner import Examiner
from recipe_guard.guards.lengths import Encoder, OutputFrames
from recipe_guard.guards.model_state import in_mode
from recipe_guard.guards.passes import LossFunction
from recipe_guard.guards.policy import Policy
from recipe_guard.guards.record import Record
from recipe_guard.guards.results import Result, add_up
from recipe_guard.guards.screen import Screen
from recipe_guard.guards.update import lower_the_scale, update
from recipe_guard.runtime.devices import device_of
from recipe_guard.runtime.ranks import Ranks


class Guard:
    """Runs training steps so that a bad utterance costs only itself. See docs/guards.md.

    `loss_fn(batch)` returns the loss summed over the batch's utterances, or that and a dict of other sums.
    It moves the batch to the device itself, and may be called several times for a step.

    `encoder(features, lengths)` returns its output and lengths; `tokenize(texts)` returns lists of ids.
    Each enables the checks that need it. `heads` holds "transducer", "ctc" or both.

    With several ranks, each constructs a guard and makes the same calls; `model` may be wrapped in DDP.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: LossFunction,
        exp_dir: str | os.PathLike[str],
        *,
        heads: Collection[str] = (),
        encoder: Encoder | None = None,
        tokenize: Callable[[list[str]], Sequence[Sequence[int]]] | None = None,
        vocab_size: int | None = None,
        blank_id: int = 0,
        scaler: Any = None,
        max_grad_norm: float | None = None,
        policy: Policy | None = None,
    ) -> None:
        if isinstance(heads, str) or not set(heads) <= {"transducer", "ctc"}:
            raise ValueError(f"heads is {heads!r}; it must be a list of 'transducer', 'ctc' or both.")
        self._model, self._optimizer, self._encoder = model, optimizer, encoder
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        self._max_grad_norm, policy = max_grad_norm, policy or Policy()
        self._ranks = Ranks()
        self._record = Record(Path(exp_dir, "guard"), self._ranks.rank, int(policy.max_saved_mb * 1e6))
        screen = Screen(heads, tokenize, vocab_size, blank_id, self.output_frames)
        self._examiner = Examiner(model, loss_fn, screen, self._record, self._ranks, policy)
        self._passes, self._referee = self._examiner.passes, self._examiner.referee
        self._output_frames: OutputFrames | None = None

    def expect(self, split: str, durations: Iterable[float], left_out: Sequence[Fault] = ()) -> None:
        """Give the budget the size of "train" or "dev", and those of its utterances that no batch will hold.

        Without this call, the budget goes by the utterances seen so far.
        """
        total = Amount()
        for seconds in durations:
            total.add(seconds)
        if self._record.expect(split, total, left_out):
            self._referee.check_budget(split)

    def output_frames(self, frames: int) -> int:
        """How many frames the encoder makes of so many, as measured on the model."""
        if self._encoder and not self._output_frames:
            self._output_frames = OutputFrames(self._model, self._encoder, self._examiner.feature_dim)
        return self._output_frames(frames) if self._output_frames else frames

    def fits(self, batch: Batch, spare_bytes: int = 0) -> bool:
        """Whether a step on the batch, optimizer state included, leaves so much memory free. Changes nothing."""
        return memory.fits(self._passes, self._optimizer, batch, spare_bytes)

    def scan(self, worst_batches: Iterable[Batch]) -> bool:
        """Try each batch, changing nothing. Those that do not fit, and their like, will be split beforehand."""
        return self._examiner.scan(self._optimizer, worst_batches)

    def step(self, batch: Batch | None) -> Result:
        """Forward, backward and an optimizer step on what is sound. A rank without a batch passes None.

        Raises `TrainingStopped` on every rank when the run must end; the weights are then those before this step.
        """
        self._record.counts.steps += 1
        scale = self._scaler.scale(torch.ones((), device=device_of(self._model))) if self._scaler else 1.0
        gradient = self._examiner.gradient(batch, scale)
        if gradient.overflowed:
            self._referee.count_overflow(lower_the_scale(self._optimizer, self._scaler))
        if gradient.used is None:
            return gradient.result
        update(self._passes.parameters, self._optimizer, self._scaler, self._max_grad_norm)
        self._record.counts.add_update(gradient.used)
        return replace(gradient.result, updated=True)

    def validate(self, dev_batches: Iterable[Batch | None]) -> Result:
        """Sum over all ranks' batches, of which each rank may have any number.

        A bad utterance adds neither loss nor frames. If the model itself fails, the loss is infinite.
        """
        with in_mode(self._model, training=False):
            return add_up(self._ranks.gather(self._examiner.evaluate(dev_batches)))

    def finish(self) -> str:
        """Make sure that the run trained a finite model within the budget, and return `summary()`."""
        for split in list(self._record.rejected):
            if split not in self._record.expected:
                self._referee.check_budget(split, is_final=True)
        self._examiner.check_model()
        return self.summary()

    def summary(self) -> str:
        """What was trained on and what was not."""
        return self._record.summary()

    def state_dict(self) -> dict[str, Any]:
        return self._record.state_dict() | {"too_big": [list(shape) for shape in self._passes.too_big]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record.load_state_dict(state)
        self._passes.too_big = [(count, frames) for count, frames in state["too_big"]]
