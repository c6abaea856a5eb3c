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
from recipe_guard.guards.batch_checks import BatchChecks
from recipe_guard.guards.forward_backward import LossFunction
from recipe_guard.guards.guarded_step import Gradient, GuardedStep
from recipe_guard.guards.lengths import Encoder, OutputFrames
from recipe_guard.guards.model_state import in_mode
from recipe_guard.guards.oom_scan import OomScan
from recipe_guard.guards.policy import Policy
from recipe_guard.guards.results import Result, add_up
from recipe_guard.guards.rollback import Rollback
from recipe_guard.guards.snapshot import TrainingState
from recipe_guard.guards.stop_rules import StopRules
from recipe_guard.guards.update import current_scale, lower_the_scale, update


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
        self._model, self._optimizer, self._encoder, self._max_grad_norm = model, optimizer, encoder, max_grad_norm
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        self._rules = StopRules(Path(exp_dir), policy or Policy())
        self._totals = self._rules.totals
        checks = BatchChecks(heads, tokenize, vocab_size, blank_id, self.output_frames)
        self._step = GuardedStep(model, loss_fn, checks, self._rules)
        self._scan = OomScan(self._step, optimizer)
        self._rollback = Rollback(self._step, TrainingState(model, optimizer, [self._scaler] if self._scaler else []))
        self._output_frames: OutputFrames | None = None

    def expect(self, split: str, durations: Iterable[float], left_out: Sequence[Fault] = ()) -> None:
        """Give the budget the size of "train" or "dev", and those of its utterances that no batch will hold.

        Without this call, the budget goes by the utterances seen so far.
        """
        total = Amount()
        for seconds in durations:
            total.add(seconds)
        self._rules.expect(split, total, left_out, version="")

    def output_frames(self, frames: int) -> int:
        """How many frames the encoder makes of so many, as measured on the model."""
        if self._encoder and not self._output_frames:
            self._output_frames = OutputFrames(self._model, self._encoder, self._step.checks.feature_dim)
        return self._output_frames(frames) if self._output_frames else frames

    def fits(self, batch: Batch, spare_bytes: int = 0) -> bool:
        """Whether a step on the batch, optimizer state included, leaves so much memory free. Changes nothing."""
        return self._scan.fits(batch, spare_bytes)

    def scan(self, worst_batches: Iterable[Batch]) -> bool:
        """Try each batch, changing nothing. Those that do not fit, and their like, will be split beforehand."""
        return self._scan.learn_splits(worst_batches)

    def step(self, batch: Batch | None) -> Result:
        """Forward, backward and an optimizer step on what is valid. A rank without a batch passes None.

        Raises `TrainingStopped` on every rank when the run must end; the weights are then those before this step.
        """
        self._totals.counts.steps += 1
        self._rollback.before_step()
        gradient = Gradient()
        with self._rollback.on_divergence():
            gradient = self._step.backward(batch, current_scale(self._scaler, self._model))
            if gradient.overflowed:
                self._rules.count_overflow(lower_the_scale(self._optimizer, self._scaler))
        self._rollback.note(gradient)
        if gradient.used is None:
            return gradient.result
        update(self._step.passes.parameters, self._optimizer, self._scaler, self._max_grad_norm)
        self._totals.counts.add_update(gradient.used)
        return replace(gradient.result, updated=True)

    def validate(self, dev_batches: Iterable[Batch | None]) -> Result:
        """Sum over all ranks' batches, of which each rank may have any number.

        A bad utterance adds neither loss nor frames. If the model itself fails, the loss is infinite.
        """
        with in_mode(self._model, training=False):
            return add_up(self._rules.ranks.gather(self._step.evaluate(dev_batches)))

    def finish(self) -> str:
        """Make sure that the run trained a finite model within the budget, and return `summary()`."""
        for split in sorted(self._totals.rejected.keys() - self._totals.expected.keys()):
            self._rules.check_budget(split, is_final=True)
        self._step.check_model()
        self._rules.check_updates()
        return self.summary()

    def summary(self) -> str:
        """What was trained on and what was not."""
        return self._totals.summary()

    def state_dict(self) -> dict[str, Any]:
        return self._totals.state_dict() | {"too_big": [list(shape) for shape in self._step.passes.too_big]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals.load_state_dict(state)
        self._step.passes.too_big = [(count, frames) for count, frames in state["too_big"]]


def parts_of(guard: Guard) -> tuple[StopRules, OomScan, Rollback]:
    """For the recipe's own trainer, which shares with the plugin more than the public methods offer."""
    return guard._rules, guard._scan, guard._rollback
