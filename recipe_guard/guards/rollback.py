"""Going back to the last healthy state when the model diverges, and on from there with a lower learning rate.

Training is judged in windows of steps. A snapshot counts as healthy once the window after it was. The data is not
wound back, so the batches that led to the divergence are passed over.
"""

import functools
import logging
import math
import statistics
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipe_guard.common.batch import Batch
from recipe_guard.common.errors import ModelFailed
from recipe_guard.common.files import file_version, numbered, read_json, write_json
from recipe_guard.guards.guarded_step import Gradient, GuardedStep
from recipe_guard.guards.model_state import undisturbed
from recipe_guard.guards.snapshot import Snapshot, TrainingState

log = logging.getLogger(__name__)

_SHORTEST_WINDOW, _LONGEST_WINDOW = 10, 200  # steps; between them, a tenth of those so far
_JUMP = 1.5  # times the healthy loss
_WINDOWS_OF_A_JUMP = 2  # in a row. Near zero, a healthy loss can treble for a few steps
_COMPARED_BATCHES = 8
_RATE_DIVISOR = 4
# A model that diverges while its rate still rises was harmed long before that showed, by a rate far too high.
_RATE_DIVISOR_IN_WARM_UP = 32


@dataclass(frozen=True)
class _Point:
    step: int  # those done
    updates: int
    rate: float
    snapshot: Snapshot
    checkpoints: dict[Path, tuple[int, int]]  # the files that there were, and their versions


class Rollback:
    """Every rank makes the same calls, and comes to the same verdicts."""

    def __init__(self, step: GuardedStep, state: TrainingState) -> None:
        self._step, self._rules, self._state = step, step.rules, state
        self._record = self._rules.events.folder / "rollbacks.json"
        self._healthy: _Point | None = None
        self._latest: _Point | None = None
        self._before_warm_up: _Point | None = None  # until the rate stops rising
        self._healthy_loss = math.inf  # the median of the last healthy window
        self._healthy_rate = math.inf  # at its end
        self._losses: list[float] = []  # of this window
        self._windows_up = 0
        self._batches: deque[Batch] = deque(maxlen=_COMPARED_BATCHES)
        self.highest_rate = math.inf

    @contextmanager
    def on_divergence(self) -> Iterator[None]:
        """If the block finds that the model has failed, roll back and go on after the block."""
        self._rules.may_roll_back = self._healthy is not None and self._rules.rollbacks_left > 0
        try:
            yield
        except ModelFailed as failure:
            if is_warming_up := self._before_warm_up is not None and self._rate > self._latest_rate:
                self._healthy = self._before_warm_up
            if self._healthy:
                self._set_aside_checkpoints_since(self._healthy)
            if not self._rules.may_roll_back:
                raise
            self._roll_back(failure, _RATE_DIVISOR_IN_WARM_UP if is_warming_up else _RATE_DIVISOR)
        finally:
            self._rules.may_roll_back = False

    def before_step(self) -> None:
        if self._rules.policy.max_rollbacks and not self._healthy:
            self._begin()
        elif len(self._losses) >= min(max(self._steps_done // 10, _SHORTEST_WINDOW), _LONGEST_WINDOW):
            with self.on_divergence():
                self._judge_window()

    def note(self, gradient: Gradient) -> None:
        if self._healthy and gradient.used:
            self._losses.append(gradient.loss / gradient.used.seconds)
            if gradient.result.utterances and self._step.passes.last_good:
                self._batches.append(self._step.passes.last_good)

    def before_saving(self) -> None:
        """The last update may have been the one that went wrong."""
        if self._healthy:
            with self.on_divergence():
                self._step.check_model()

    @property
    def _steps_done(self) -> int:
        return self._rules.totals.counts.steps - 1

    @property
    def _rate(self) -> float:
        return min(self._scheduled_rate, self.highest_rate)

    @property
    def _latest_rate(self) -> float:
        return self._latest.rate if self._latest else math.inf

    @property
    def _scheduled_rate(self) -> float:
        return max(float(group["lr"]) for group in self._state.optimizer.param_groups)

    def _begin(self) -> None:
        """A checkpoint may be older than a rollback, so those have a record of their own."""
        if self._rules.ranks.rank == 0 and not self._steps_done:
            self._record.unlink(missing_ok=True)
        if earlier := self._rules.ranks.gather(self._rules.ranks.rank == 0 and self._read_record())[0]:
            self._rules.totals.counts.rollbacks = earlier["rollbacks"]
            self._limit_rate(earlier["highest_rate"])
            log.info(f"The learning rate stays at most {self.highest_rate:.3g}, as {self._record} says.")
        self._before_warm_up = self._healthy = self._latest = self._point()

    def _read_record(self) -> dict[str, Any] | None:
        return read_json(self._record) if self._record.exists() else None

    def _point(self) -> _Point:
        versions = {path: file_version(path) for path in self._checkpoints()}
        return _Point(self._steps_done, self._rules.totals.counts.updates, self._rate, Snapshot(self._state), versions)

    def _judge_window(self) -> None:
        assert self._healthy
        loss, self._losses = statistics.median(self._losses), []
        if loss > _JUMP * self._healthy_loss > 0:
            # Augmentation, or a term that comes into the loss, would raise it for the healthy weights too.
            now = self._loss_on_recent_batches()
            with self._healthy.snapshot.its_weights():
                before = self._loss_on_recent_batches()
            if now > _JUMP * before > 0:
                self._windows_up += 1
                if self._windows_up < _WINDOWS_OF_A_JUMP:
                    return
                jump = f"{now / before:.1f} times that of its weights of step {self._healthy.step:,}"
                self._rules.stop("loss_jumped", f"The model diverged: its loss is {jump}.", "Lower the learning rate.")
        self._windows_up = 0
        if self._rate <= self._latest_rate:
            self._before_warm_up = None
        self._healthy, self._healthy_loss, self._healthy_rate = self._latest, loss, self._rate
        self._latest = self._point()

    def _loss_on_recent_batches(self) -> float:
        passes = self._step.passes
        with undisturbed(self._state.model, training=False):
            passes.begin_step()
            results = [passes.run(batch, None) for batch in self._batches]
        return sum(self._rules.ranks.gather(sum(math.inf if each.code else each.loss for each in results)))

    def _roll_back(self, failure: ModelFailed, divisor: float) -> None:
        assert self._healthy
        rules, counts = self._rules, self._rules.totals.counts
        self._healthy.snapshot.restore()
        self._latest, self._losses, rules.failures_in_a_row = self._healthy, [], 0
        self._before_warm_up, self._windows_up = None, 0
        self._limit_rate(min(self._healthy_rate, self._rate) / divisor)
        counts.rollbacks, counts.updates = counts.rollbacks + 1, self._healthy.updates
        if rules.ranks.rank == 0:
            write_json(self._record, {"rollbacks": counts.rollbacks, "highest_rate": self.highest_rate})
            detail = (
                f"{failure.cause} Went back to the state of step {self._healthy.step:,}, with a learning rate of at "
                f"most {self.highest_rate:.3g} from now on (rollback {counts.rollbacks} of "
                f"{rules.policy.max_rollbacks})."
            )
            rules.events.write(failure.code, "rolled_back", detail, to_step=self._healthy.step)

    def _limit_rate(self, highest: float) -> None:
        """Only for the length of each update, since the schedule is the caller's."""
        optimizer, is_first = self._state.optimizer, self.highest_rate == math.inf
        self.highest_rate, update = highest, optimizer.step

        @functools.wraps(update)
        def limited_update(*args: Any, **kwargs: Any) -> Any:
            rates = [group["lr"] for group in optimizer.param_groups]
            if (scheduled := self._scheduled_rate) > self.highest_rate:
                for group in optimizer.param_groups:
                    group["lr"] = group["lr"] * self.highest_rate / scheduled
            try:
                return update(*args, **kwargs)
            finally:
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate

        if is_first:
            vars(optimizer)["step"] = limited_update

    def _checkpoints(self) -> list[Path]:
        exp_dir, kinds = self._record.parent.parent, ("epoch", "checkpoint") if self._rules.ranks.rank == 0 else ()
        return [path for kind in kinds for path in numbered(exp_dir, kind).values()]

    def _set_aside_checkpoints_since(self, healthy: _Point) -> None:
        """So that none of them is resumed from, or averaged."""
        for path in self._checkpoints():
            if healthy.checkpoints.get(path) != file_version(path):
                aside = path.replace(path.with_name(f"bad-model-{path.name}"))
                log.warning(f"{path} is from after the last healthy state, so it is now {aside}.")
