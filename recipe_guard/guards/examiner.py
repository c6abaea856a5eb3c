"""All of a guarded step but the optimizer's part, which `Guard` takes itself and an icefall script keeps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.common.budget import Amount
from recipe_guard.common.faults import Fault
from recipe_guard.common.features import FRAME_SECONDS
from recipe_guard.guards import memory
from recipe_guard.guards.blame import Outcome, run_and_blame, sound_data_fails
from recipe_guard.guards.model_state import undisturbed
from recipe_guard.guards.passes import LossFunction, Passes
from recipe_guard.guards.policy import Policy
from recipe_guard.guards.record import Record
from recipe_guard.guards.referee import Referee, Vote
from recipe_guard.guards.results import Result, add_up, result_of
from recipe_guard.guards.screen import Screen
from recipe_guard.runtime.failures import describe, is_fatal
from recipe_guard.runtime.ranks import Ranks


@dataclass(frozen=True)
class Gradient:
    """What a batch left in the model."""

    result: Result = field(default_factory=Result)  # this rank's
    used: Amount | None = None  # by all ranks; None if there is no gradient to step on
    overflowed: bool = False  # there is none only because the fp16 scale was too high


class Examiner:
    """With several ranks, each makes the same calls."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction, screen: Screen, record: Record, ranks: Ranks, policy: Policy
    ) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model.broadcast_buffers = False  # a collective inside forward, which a rank may skip or repeat
        self._screen, self._record, self._ranks = screen, record, ranks
        self.passes = Passes(model, loss_fn)
        self.referee = Referee(self.passes, ranks, record, policy)
        self.feature_dim = 80  # until a batch shows otherwise

    def scan(self, optimizer: torch.optim.Optimizer, worst_batches: Iterable[Batch]) -> bool:
        """Try each batch, changing nothing. Those that do not fit, and their like, will be split beforehand."""
        known = len(self.passes.too_big)
        all_fit = True
        for batch in worst_batches:
            sound = self.screened(batch)[0]
            while sound is not None and not memory.fits(self.passes, optimizer, sound):
                all_fit = False
                if batches.size(sound) == 1:
                    break
                self.passes.too_big.append(tuple(sound["inputs"].shape[:2]))
                sound = max(batches.halves(sound), key=lambda half: half["inputs"].numel())
        self._record.counts.splits += self._report_splits(known)
        return all_fit

    def gradient(self, batch: Batch | None, scale: Tensor | float) -> Gradient:
        """Leave in the model the gradient of `scale` times the loss of what is sound, averaged over the ranks."""
        outcome, vote, error = self._attempt("train", batch, scale)
        votes = self.referee.agree("train", vote, error)
        unused = [vote.unused_parameters for vote in votes if vote.unused_parameters is not None]
        self.referee.count_failures(votes, any_gradient=bool(unused), error=outcome.error)
        if not unused:
            return Gradient()
        if any(vote.overflowed for vote in votes):
            return Gradient(result_of(outcome), overflowed=True)
        self._ranks.average_gradients(self.passes.parameters, frozenset.intersection(*unused))
        used = Amount(sum(vote.used.utterances for vote in votes), sum(vote.used.seconds for vote in votes))
        return Gradient(result_of(outcome), used)

    def evaluate(self, dev_batches: Iterable[Batch | None]) -> Result:
        """This rank's sums. A bad utterance adds nothing; if the model itself fails, the loss is infinite."""
        results, total, error = [], Vote(), None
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
        self.referee.agree("dev", total, error)
        return add_up(results)

    def check_model(self) -> None:
        """Stop unless the steps so far have made a model that is finite and works."""
        self.referee.stop_if_weights_are_lost()
        with undisturbed(self.passes.model, training=False):
            self.passes.begin_step()
            has_diverged = sound_data_fails(self.passes, None)
        if any(self._ranks.gather(has_diverged)):
            self.referee.stop_for(
                "diverged", "The model diverged in its last step, and now fails on data that it trained on."
            )
        if self._record.counts.steps and not self._record.counts.updates:
            self.referee.stop_for("no_update", f"None of the {self._record.counts.steps} steps made an update.")

    def screened(self, batch: Batch) -> tuple[Batch | None, list[Fault]]:
        unreadable = list(batch.get("faults", ()))
        if "inputs" not in batch and unreadable:
            return None, unreadable
        self.feature_dim = batch["inputs"].size(2)
        sound, faults = self._screen(self._named(batch))
        return sound, unreadable + faults

    def _named(self, batch: Batch) -> Batch:
        if "inputs" not in batch or "cut_ids" in batch:
            return batch
        return batch | {"cut_ids": batches.cut_ids(batch, f"step{self._record.counts.steps}-rank{self._ranks.rank}")}

    def _attempt(
        self, split: str, batch: Batch | None, scale: Tensor | float | None
    ) -> tuple[Outcome, Vote, Exception | None]:
        """This rank's part. It never raises, because the others are waiting for its vote."""
        outcome, vote = Outcome(), Vote()
        try:
            self.passes.begin_step()
            if batch is not None:
                batch, known = self._named(batch), len(self.passes.too_big)
                sound, vote.faults = self.screened(batch)
                if sound is not None:
                    outcome = run_and_blame(self.passes, sound, scale)
                vote.faults += outcome.faults
                vote.splits = self._report_splits(known)
                self.referee.fill_in(vote, split, batch, outcome)
        except Exception as error:
            code = "cuda_error" if is_fatal(error) else "bug"
            vote.stop = f"{describe(error)}." + " CUDA cannot recover from this." * is_fatal(error)
            self._record.event(code, "stopped", vote.stop, batch=self._record.save(batch, [], vote.stop))
            return outcome, vote, error
        never_worked = self.passes.last_good is None and self.referee.failures_in_a_row > 0
        is_bug = outcome.error and not outcome.batch and (outcome.fails_everything or never_worked)
        if is_bug:
            vote.stop = outcome.model_fault
        return outcome, vote, outcome.error if is_bug else None

    def _report_splits(self, known: int) -> int:
        for count, frames in (new := self.passes.too_big[known:]):
            detail = f"{count} utterances of up to {frames * FRAME_SECONDS:.1f} s do not fit in memory together."
            self._record.event("out_of_memory", "split", f"{detail} Such batches run in pieces from now on.")
        return len(new)
