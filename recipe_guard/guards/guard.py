"""The guard around a training step."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipe_guard.budget import Amount
from recipe_guard.feasibility import FRAME_SECONDS
from recipe_guard.guards import batch as batches
from recipe_guard.guards import memory
from recipe_guard.guards.batch import Batch, Fault
from recipe_guard.guards.blame import Outcome, run_and_blame, sound_data_fails
from recipe_guard.guards.failures import describe, is_fatal
from recipe_guard.guards.lengths import Encoder, OutputFrames
from recipe_guard.guards.model_state import device_of, in_mode, undisturbed
from recipe_guard.guards.passes import LossFunction, Passes
from recipe_guard.guards.policy import Policy
from recipe_guard.guards.ranks import Ranks
from recipe_guard.guards.record import Record
from recipe_guard.guards.referee import Referee, Vote
from recipe_guard.guards.results import Result, add_up, result_of
from recipe_guard.guards.screen import Screen
from recipe_guard.guards.update import lower_the_scale, update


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
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model.broadcast_buffers = False  # a collective inside forward, which a rank may skip or repeat
        self._model, self._optimizer, self._encoder = model, optimizer, encoder
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        self._max_grad_norm, policy = max_grad_norm, policy or Policy()
        self._ranks = Ranks()
        self._passes = Passes(model, loss_fn)
        self._record = Record(Path(exp_dir, "guard"), self._ranks.rank, int(policy.max_saved_mb * 1e6))
        self._referee = Referee(self._passes, self._ranks, self._record, policy)
        self._screen = Screen(heads, tokenize, vocab_size, blank_id, self.output_frames)
        self._output_frames: OutputFrames | None = None
        self._feature_dim = 80  # until a batch shows otherwise

    def expect(self, split: str, durations: Iterable[float], left_out: Sequence[Fault] = ()) -> None:
        """Give the budget the size of "train" or "dev", and those of its utterances that no batch will hold.

        Without this call, the budget goes by the utterances seen so far.
        """
        seconds = list(durations)
        self._record.expected[split] = Amount(len(seconds), sum(seconds))
        if self._ranks.rank == 0:
            self._record.report(split, left_out, "filtered")
        has_news = any(not fault.requested and fault.id not in self._record.rejected[split] for fault in left_out)
        self._record.reject(split, left_out)
        if has_news:
            self._referee.check_budget(split)

    def output_frames(self, frames: int) -> int:
        """How many frames the encoder makes of so many, as measured on the model."""
        if self._encoder and not self._output_frames:
            self._output_frames = OutputFrames(self._model, self._encoder, self._feature_dim)
        return self._output_frames(frames) if self._output_frames else frames

    def fits(self, batch: Batch, spare_bytes: int = 0) -> bool:
        """Whether a step on the batch, optimizer state included, leaves so much memory free. Changes nothing."""
        return memory.fits(self._passes, self._optimizer, batch, spare_bytes)

    def scan(self, worst_batches: Iterable[Batch]) -> bool:
        """Try each batch, changing nothing. Those that do not fit, and their like, will be split beforehand."""
        known = len(self._passes.too_big)
        all_fit = True
        for batch in worst_batches:
            sound = self._screened(self._named(batch))[0]
            while sound is not None and not self.fits(sound):
                all_fit = False
                if batches.size(sound) == 1:
                    break
                self._passes.too_big.append(tuple(sound["inputs"].shape[:2]))
                sound = max(batches.halves(sound), key=lambda half: half["inputs"].numel())
        self._record.counts.splits += self._report_splits(known)
        return all_fit

    def step(self, batch: Batch | None) -> Result:
        """Forward, backward and an optimizer step on what is sound. A rank without a batch passes None.

        Raises `TrainingStopped` on every rank when the run must end; the weights are then those before this step.
        """
        counts = self._record.counts
        counts.steps += 1
        scale = self._scaler.scale(torch.ones((), device=device_of(self._model))) if self._scaler else 1.0
        outcome, vote, error = self._attempt("train", batch, scale)
        votes = self._referee.agree("train", vote, error)

        unused = [vote.unused_parameters for vote in votes if vote.unused_parameters is not None]
        self._referee.count_failures(votes, any_gradient=bool(unused), error=outcome.error)
        if not unused:
            return Result()
        if any(vote.overflowed for vote in votes):
            self._referee.count_overflow(lower_the_scale(self._optimizer, self._scaler))
            return result_of(outcome)
        self._ranks.average_gradients(self._passes.parameters, frozenset.intersection(*unused))
        update(self._passes.parameters, self._optimizer, self._scaler, self._max_grad_norm)
        counts.updates += 1
        counts.utterances += sum(vote.used.utterances for vote in votes)
        counts.seconds += sum(vote.used.seconds for vote in votes)
        return result_of(outcome, updated=True)

    def validate(self, dev_batches: Iterable[Batch | None]) -> Result:
        """Sum over all ranks' batches, of which each rank may have any number.

        A bad utterance adds neither loss nor frames. If the model itself fails, the loss is infinite.
        """
        results, total, error = [], Vote(), None
        with in_mode(self._model, training=False):
            for batch in dev_batches:
                outcome, vote, error = self._attempt("dev", batch, None)
                failed = outcome.model_fault and not outcome.batch
                results.append(Result(loss=math.inf) if failed else result_of(outcome))
                total.faults += vote.faults
                total.recovered += vote.recovered
                total.splits += vote.splits
                total.first_seen.add(vote.first_seen.seconds, vote.first_seen.utterances)
                total.stop = vote.stop
                if vote.stop:
                    break
        self._referee.agree("dev", total, error)
        return add_up(self._ranks.gather(add_up(results)))

    def finish(self) -> str:
        """Make sure that the run trained a finite model within the budget, and return `summary()`."""
        for split in list(self._record.rejected):
            if split not in self._record.expected:
                self._referee.check_budget(split, is_final=True)
        self._referee.stop_if_weights_are_lost()
        with undisturbed(self._model, training=False):
            self._passes.begin_step()
            has_diverged = sound_data_fails(self._passes, None)
        if any(self._ranks.gather(has_diverged)):
            self._referee.stop_for(
                "diverged", "The model diverged in its last step, and now fails on data that it trained on."
            )
        if self._record.counts.steps and not self._record.counts.updates:
            self._referee.stop_for("no_update", f"None of the {self._record.counts.steps} steps made an update.")
        return self.summary()

    def summary(self) -> str:
        """What was trained on and what was not."""
        return self._record.summary()

    def state_dict(self) -> dict[str, Any]:
        return self._record.state_dict() | {"too_big": [list(shape) for shape in self._passes.too_big]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record.load_state_dict(state)
        self._passes.too_big = [(count, frames) for count, frames in state["too_big"]]

    def _named(self, batch: Batch) -> Batch:
        if "inputs" not in batch or "cut_ids" in batch:
            return batch
        return batch | {"cut_ids": batches.cut_ids(batch, f"step{self._record.counts.steps}-rank{self._ranks.rank}")}

    def _screened(self, batch: Batch) -> tuple[Batch | None, list[Fault]]:
        unreadable = list(batch.get("faults", ()))
        if "inputs" not in batch and unreadable:
            return None, unreadable
        self._feature_dim = batch["inputs"].size(2)
        sound, faults = self._screen(batch)
        return sound, unreadable + faults

    def _attempt(
        self, split: str, batch: Batch | None, scale: Tensor | float | None
    ) -> tuple[Outcome, Vote, Exception | None]:
        """This rank's part. It never raises, because the others are waiting for its vote."""
        outcome, vote = Outcome(), Vote()
        try:
            self._passes.begin_step()
            if batch is not None:
                batch, known = self._named(batch), len(self._passes.too_big)
                sound, vote.faults = self._screened(batch)
                if sound is not None:
                    outcome = run_and_blame(self._passes, sound, scale)
                vote.faults += outcome.faults
                vote.splits = self._report_splits(known)
                self._referee.fill_in(vote, split, batch, outcome)
        except Exception as error:
            code = "cuda_error" if is_fatal(error) else "bug"
            vote.stop = f"{describe(error)}." + " CUDA cannot recover from this." * is_fatal(error)
            self._record.event(code, "stopped", vote.stop, batch=self._record.save(batch, [], vote.stop))
            return outcome, vote, error
        never_worked = self._passes.last_good is None and self._referee.failures_in_a_row > 0
        is_bug = outcome.error and not outcome.batch and (outcome.fails_everything or never_worked)
        if is_bug:
            vote.stop = outcome.model_fault
        return outcome, vote, outcome.error if is_bug else None

    def _report_splits(self, known: int) -> int:
        for count, frames in (new := self._passes.too_big[known:]):
            detail = f"{count} utterances of up to {frames * FRAME_SECONDS:.1f} s do not fit in memory together."
            self._record.event("out_of_memory", "split", f"{detail} Such batches run in pieces from now on.")
        return len(new)
