"""What the ranks tell each other after a pass, and the rules by which they all stop."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.common.budget import Amount
from recipe_guard.common.errors import ModelFailed, TrainingStopped
from recipe_guard.common.faults import Fault
from recipe_guard.common.features import FRAME_SECONDS
from recipe_guard.common.finite import non_finite_names
from recipe_guard.guards.blame import SMALLEST_SCALE, Outcome
from recipe_guard.guards.passes import Passes
from recipe_guard.guards.policy import Policy
from recipe_guard.guards.record import Record
from recipe_guard.guards.results import result_of
from recipe_guard.runtime.failures import is_fatal
from recipe_guard.runtime.ranks import Ranks

_MODEL_FAILURES = ("model_faults", "diverged", "non_finite_weights", "scale_collapsed")


@dataclass
class Vote:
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


class Referee:
    def __init__(self, passes: Passes, ranks: Ranks, record: Record, policy: Policy) -> None:
        self._passes, self._ranks, self._record, self._policy = passes, ranks, record, policy
        self._seen_ids: set[tuple[str, str]] = set()
        self.failures_in_a_row = 0

    def fill_in(self, vote: Vote, split: str, batch: Batch, outcome: Outcome) -> None:
        must_raise = self._policy.on_bad_batch == "raise"
        self._record.report(split, vote.faults, "stopped" if must_raise else "rejected", batch)
        if outcome.batch:
            result = result_of(outcome)
            vote.used, vote.overflowed = Amount(result.utterances, result.frames * FRAME_SECONDS), outcome.overflowed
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

    def _count_first_seen(self, vote: Vote, split: str, outcome: Outcome) -> None:
        seconds = {fault.id: fault.seconds for fault in vote.faults}
        if outcome.batch:
            lengths = batches.as_list(outcome.batch["supervisions"]["num_frames"])
            seconds |= {n: f * FRAME_SECONDS for n, f in zip(outcome.batch["cut_ids"], lengths, strict=True)}
        for name, length in seconds.items():
            if (split, name) not in self._seen_ids:
                self._seen_ids.add((split, name))
                vote.first_seen.add(length)

    def agree(self, split: str, vote: Vote, error: Exception | None) -> list[Vote]:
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
            self.check_budget(split)
        return votes

    def count_failures(self, votes: Sequence[Vote], any_gradient: bool, error: Exception | None) -> None:
        counts, policy = self._record.counts, self._policy
        skipping = [vote for vote in votes if vote.skipped]
        counts.model_faults += len(skipping)
        counts.skipped_utterances += sum(vote.skipped for vote in skipping)
        reason = next((vote.failure for vote in (*skipping, *votes) if vote.failure), "")
        if any_gradient:
            self.failures_in_a_row = 0
        elif reason:
            counts.failed_steps += 1
            self.failures_in_a_row += 1
            self.stop_if_weights_are_lost()
            if self.failures_in_a_row >= policy.max_failed_steps:
                preface = f"{self.failures_in_a_row} steps in a row failed, which is the limit (--max-failed-steps)."
                self.stop_for("model_faults" if skipping else "failed_steps", f"{preface} In the last: {reason}", error)
        # A model that fails often, or on one rank only, never fails many whole steps in a row.
        share = counts.model_faults / (counts.steps * len(votes))
        if skipping and counts.model_faults >= policy.max_failed_steps and share > policy.max_rejected:
            preface = f"The model has failed on {share:.1%} of all batches, which is over the budget (--max-rejected)."
            self.stop_for("model_faults", f"{preface} In the last: {reason}", error)

    def count_overflow(self, new_scale: float) -> None:
        self._record.counts.overflows += 1
        if new_scale <= 2 * SMALLEST_SCALE:
            self.stop_for(
                "scale_collapsed",
                f"grad_scale is too small: it fell to {new_scale:.1e} and gradients still overflow fp16, so the "
                "model is diverging. Lower the learning rate, or use --use-bf16 true.",
            )

    def check_budget(self, split: str, is_final: bool = False) -> None:
        self.stop_for("budget", self._record.reason_to_stop(split, self._policy.max_rejected, is_final))

    def stop_if_weights_are_lost(self) -> None:
        if names := non_finite_names(dict(self._passes.model.named_parameters())):
            reason = f"The model diverged: {len(names)} of its weights are not finite, the first being {names[0]}."
            self.stop_for("non_finite_weights", f"{reason} Lower the learning rate.")

    def stop_for(self, code: str, reason: str | None, error: Exception | None = None) -> None:
        """For reasons that every rank finds by itself."""
        if reason:
            if self._ranks.rank == 0:
                self._record.event(code, "stopped", reason)
            raise (ModelFailed if code in _MODEL_FAILURES else TrainingStopped)(reason) from error
