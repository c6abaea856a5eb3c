"""The guard around a training step."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipe_guard.budget import Amount
from recipe_guard.errors import ModelFailed, TrainingStopped
from recipe_guard.guards import batch as batches
from recipe_guard.guards import memory
from recipe_guard.guards.batch import FRAME_SECONDS, Batch, Fault
from recipe_guard.guards.blame import SMALLEST_SCALE, Outcome, run_and_blame, sound_data_fails
from recipe_guard.guards.failures import describe, is_fatal
from recipe_guard.guards.lengths import Encoder, OutputFrames
from recipe_guard.guards.model_state import device_of, in_mode, non_finite_names, undisturbed
from recipe_guard.guards.passes import LossFunction, Passes
from recipe_guard.guards.policy import Policy
from recipe_guard.guards.ranks import Ranks
from recipe_guard.guards.record import Record
from recipe_guard.guards.screen import Screen

_MODEL_FAILURES = ("model_faults", "diverged", "non_finite_weights", "scale_collapsed")


@dataclass(frozen=True)
class Result:
    """Sums over the utterances that were used: this rank's for a step, all ranks' for validation."""

    loss: float = 0.0
    utterances: int = 0
    frames: int = 0  # of input
    info: dict[str, Any] = field(default_factory=dict)  # what the loss function returned beside the loss
    updated: bool = False  # the optimizer stepped


@dataclass
class _Vote:
    """What a rank tells the others about its batch."""

    used: Amount = field(default_factory=Amount)
    first_seen: Amount = field(default_factory=Amount)
    faults: list[Fault] = field(default_factory=list)
    recovered: list[str] = field(default_factory=list)  # rejected earlier, and sound now
    skipped: int = 0  # utterances, because the model failed
    unused_parameters: frozenset[int] | None = None  # None: no gradient at all
    overflowed: bool = False
    splits: int = 0
    failure: str = ""  # why the batch gave nothing
    stop: str = ""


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
        self._max_grad_norm, self._policy = max_grad_norm, policy or Policy()
        self._ranks = Ranks()
        self._passes = Passes(model, loss_fn)
        self._record = Record(Path(exp_dir, "guard"), self._ranks.rank, int(self._policy.max_saved_mb * 1e6))
        self._screen = Screen(heads, tokenize, vocab_size, blank_id, self.output_frames)
        self._output_frames: OutputFrames | None = None
        self._feature_dim = 80  # until a batch shows otherwise
        self._seen_ids: set[tuple[str, str]] = set()
        self._failures_in_a_row = 0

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
            self._stop_for("budget", self._record.reason_to_stop(split, self._policy.max_rejected))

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
        votes = self._agree("train", vote, error)

        unused = [vote.unused_parameters for vote in votes if vote.unused_parameters is not None]
        self._count_failures(votes, any_gradient=bool(unused), error=outcome.error)
        if not unused:
            return Result()
        if any(vote.overflowed for vote in votes):
            self._lower_the_scale()
            return _result(outcome, updated=False)
        self._ranks.average_gradients(self._passes.parameters, frozenset.intersection(*unused))
        update(self._passes.parameters, self._optimizer, self._scaler, self._max_grad_norm)
        counts.updates += 1
        counts.utterances += sum(vote.used.utterances for vote in votes)
        counts.seconds += sum(vote.used.seconds for vote in votes)
        return _result(outcome, updated=True)

    def validate(self, dev_batches: Iterable[Batch | None]) -> Result:
        """Sum over all ranks' batches, of which each rank may have any number.

        A bad utterance adds neither loss nor frames. If the model itself fails, the loss is infinite.
        """
        results, total, error = [], _Vote(), None
        with in_mode(self._model, training=False):
            for batch in dev_batches:
                outcome, vote, error = self._attempt("dev", batch, None)
                failed = outcome.model_fault and not outcome.batch
                results.append(Result(loss=math.inf) if failed else _result(outcome, updated=False))
                total.faults += vote.faults
                total.recovered += vote.recovered
                total.splits += vote.splits
                total.first_seen.add(vote.first_seen.seconds, vote.first_seen.utterances)
                total.stop = vote.stop
                if vote.stop:
                    break
        self._agree("dev", total, error)
        return add_up(self._ranks.gather(add_up(results)))

    def finish(self) -> str:
        """Make sure that the run trained a finite model within the budget, and return `summary()`."""
        for split in list(self._record.rejected):
            if split not in self._record.expected:
                self._stop_for("budget", self._record.reason_to_stop(split, self._policy.max_rejected, is_final=True))
        self._stop_if_weights_are_lost()
        with undisturbed(self._model, training=False):
            self._passes.begin_step()
            has_diverged = sound_data_fails(self._passes, None)
        if any(self._ranks.gather(has_diverged)):
            self._stop_for("diverged", "The model diverged in its last step, and now fails on data that it trained on.")
        if self._record.counts.steps and not self._record.counts.updates:
            self._stop_for("no_update", f"None of the {self._record.counts.steps} steps made an update.")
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
    ) -> tuple[Outcome, _Vote, Exception | None]:
        """This rank's part. It never raises, because the others are waiting for its vote."""
        outcome, vote = Outcome(), _Vote()
        try:
            self._passes.begin_step()
            if batch is not None:
                batch, known = self._named(batch), len(self._passes.too_big)
                sound, vote.faults = self._screened(batch)
                if sound is not None:
                    outcome = run_and_blame(self._passes, sound, scale)
                vote.faults += outcome.faults
                vote.splits = self._report_splits(known)
                self._fill_in(vote, split, batch, outcome)
        except Exception as error:
            code = "cuda_error" if is_fatal(error) else "bug"
            vote.stop = f"{describe(error)}." + " CUDA cannot recover from this." * is_fatal(error)
            self._record.event(code, "stopped", vote.stop, batch=self._record.save(batch, [], vote.stop))
            return outcome, vote, error
        is_bug = outcome.error and not outcome.batch and (outcome.fails_everything or self._never_worked_twice())
        if is_bug:
            vote.stop = outcome.model_fault
        return outcome, vote, outcome.error if is_bug else None

    def _never_worked_twice(self) -> bool:
        return self._passes.last_good is None and self._failures_in_a_row > 0

    def _fill_in(self, vote: _Vote, split: str, batch: Batch, outcome: Outcome) -> None:
        must_raise = self._policy.on_bad_batch == "raise"
        self._record.report(split, vote.faults, "stopped" if must_raise else "rejected", batch)
        if outcome.batch:
            result = _result(outcome, updated=False)
            vote.used, vote.overflowed = (Amount(result.utterances, result.frames * FRAME_SECONDS), outcome.overflowed)
            vote.recovered = [name for name in outcome.batch["cut_ids"] if name in self._record.rejected[split]]
            vote.unused_parameters = frozenset(i for i, p in enumerate(self._passes.parameters) if p.grad is None)
        elif vote.faults:
            vote.failure = f"every utterance of the batch was rejected, such as {vote.faults[0]}"
        if outcome.model_fault:
            detail = f"No utterance is to blame, so the model is. {outcome.model_fault}."
            guilty = {fault.id for fault in vote.faults}
            skipped = [] if outcome.batch else [name for name in batch["cut_ids"] if name not in guilty]
            action, path = "retried" if outcome.batch else "skipped", self._record.save(batch, [], detail)
            self._record.event("model_fault", action, detail, split=split, batch=path, skipped_ids=skipped)
            vote.failure, vote.skipped = detail, len(skipped)
        if must_raise and (vote.faults or outcome.model_fault):
            vote.stop = f"{vote.faults[0] if vote.faults else vote.failure} Stopping, as --on-bad-batch is raise."
        if split not in self._record.expected:
            self._count_first_seen(vote, split, outcome)

    def _count_first_seen(self, vote: _Vote, split: str, outcome: Outcome) -> None:
        seconds = {fault.id: fault.seconds for fault in vote.faults}
        if outcome.batch:
            lengths = batches.as_list(outcome.batch["supervisions"]["num_frames"])
            seconds |= {n: f * FRAME_SECONDS for n, f in zip(outcome.batch["cut_ids"], lengths, strict=True)}
        for name, length in seconds.items():
            if (split, name) not in self._seen_ids:
                self._seen_ids.add((split, name))
                vote.first_seen.add(length)

    def _report_splits(self, known: int) -> int:
        for count, frames in (new := self._passes.too_big[known:]):
            detail = f"{count} utterances of up to {frames * FRAME_SECONDS:.1f} s do not fit in memory together."
            self._record.event("out_of_memory", "split", f"{detail} Such batches run in pieces from now on.")
        return len(new)

    def _agree(self, split: str, vote: _Vote, error: Exception | None) -> list[_Vote]:
        votes = self._ranks.gather(vote)
        for other in votes:
            self._record.reject(split, other.faults, other.recovered)
            self._record.seen[split].add(other.first_seen.seconds, other.first_seen.utterances)
            self._record.counts.splits += other.splits
        if error and not is_fatal(error):
            raise error  # a bug, which needs its own traceback
        for rank, other in enumerate(votes):
            if other.stop:
                raise TrainingStopped(f"{f'Rank {rank}: ' * (len(votes) > 1)}{other.stop}") from error
        if any(other.faults for other in votes):
            self._stop_for("budget", self._record.reason_to_stop(split, self._policy.max_rejected))
        return votes

    def _count_failures(self, votes: Sequence[_Vote], any_gradient: bool, error: Exception | None) -> None:
        counts, policy = self._record.counts, self._policy
        skipping = [vote for vote in votes if vote.skipped]
        counts.model_faults += len(skipping)
        counts.skipped_utterances += sum(vote.skipped for vote in skipping)
        reason = next((vote.failure for vote in (*skipping, *votes) if vote.failure), "")
        if any_gradient:
            self._failures_in_a_row = 0
        elif reason:
            counts.failed_steps += 1
            self._failures_in_a_row += 1
            self._stop_if_weights_are_lost()
            if self._failures_in_a_row >= policy.max_failed_steps:
                preface = f"{self._failures_in_a_row} steps in a row failed, which is the limit (--max-failed-steps)."
                self._stop_for(
                    "model_faults" if skipping else "failed_steps", f"{preface} In the last: {reason}", error
                )
        # A model that fails often, or on one rank only, never fails many whole steps in a row.
        share = counts.model_faults / (counts.steps * len(votes))
        if skipping and counts.model_faults >= policy.max_failed_steps and share > policy.max_rejected:
            preface = f"The model has failed on {share:.1%} of all batches, which is over the budget (--max-rejected)."
            self._stop_for("model_faults", f"{preface} In the last: {reason}", error)

    def _lower_the_scale(self) -> None:
        """Let the scaler find an overflow, as it would have, on every rank."""
        parameter = next(p for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad)
        parameter.grad = torch.full_like(parameter, math.inf)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._record.counts.overflows += 1
        if (scale := self._scaler.get_scale()) <= 2 * SMALLEST_SCALE:
            self._stop_for(
                "scale_collapsed",
                f"grad_scale is too small: it fell to {scale:.1e} and gradients still overflow fp16, so the model "
                "is diverging. Lower the learning rate, or use --use-bf16 true.",
            )

    def _stop_if_weights_are_lost(self) -> None:
        if names := non_finite_names(dict(self._model.named_parameters())):
            reason = f"The model diverged: {len(names)} of its weights are not finite, the first being {names[0]}."
            self._stop_for("non_finite_weights", f"{reason} Lower the learning rate.")

    def _stop_for(self, code: str, reason: str | None, error: Exception | None = None) -> None:
        """For reasons that every rank finds by itself."""
        if reason:
            if self._ranks.rank == 0:
                self._record.event(code, "stopped", reason)
            raise (ModelFailed if code in _MODEL_FAILURES else TrainingStopped)(reason) from error


def update(
    parameters: Sequence[nn.Parameter], optimizer: torch.optim.Optimizer, scaler: Any, max_grad_norm: float | None
) -> None:
    if scaler:
        scaler.unscale_(optimizer)
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm)
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()


def add_up(results: Iterable[Result]) -> Result:
    loss, utterances, frames, info = 0.0, 0, 0, dict[str, float]()
    for result in results:
        loss, utterances, frames = loss + result.loss, utterances + result.utterances, frames + result.frames
        for name, value in result.info.items():
            info[name] = info.get(name, 0.0) + float(value)
    return Result(loss, utterances, frames, info)


def _result(outcome: Outcome, updated: bool) -> Result:
    if not outcome.batch:
        return Result(updated=updated)
    lengths = batches.as_list(outcome.batch["supervisions"]["num_frames"])
    return Result(outcome.result.loss, len(lengths), sum(lengths), outcome.result.info, updated)
