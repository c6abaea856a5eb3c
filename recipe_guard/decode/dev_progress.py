"""What either trainer says after an epoch, and which epochs it leaves to be averaged. Only rank 0 has one."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from lhotse.cut.set import deserialize_cut
from torch import Tensor

from recipe_guard.common.console import plural
from recipe_guard.common.history import History, read_history
from recipe_guard.data.cut_table import CutTable
from recipe_guard.decode.decoder import Decoder
from recipe_guard.decode.front_end import FrontEnd
from recipe_guard.decode.options import METHODS, SearchOptions
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.experiment.checkpoints import Average
from recipe_guard.experiment.folder import Experiment
from recipe_guard.guards.model_state import undisturbed
from recipe_guard.runtime import activity
from recipe_guard.runtime.failures import in_halves
from recipe_guard.scoring.alignment import align, choose_metric
from recipe_guard.scoring.error_rates import USELESS_PERCENT

log = logging.getLogger(__name__)

Percent = dict[str, float] | None  # the error rate of each head, if dev could be decoded

_WARM_UPS_TO_WAIT, _FEWEST_STEPS_TO_WAIT = 4, 1000
_POINTS_OF_PROGRESS = 10  # on dev, since half of the steps ago: a model that gains so many is only slow
_MOST_SECONDS = 600  # of dev
_AT_A_TIME = 32
_LIKELY_CAUSES = (
    "Likely causes: transcripts that do not belong to their audio (listen to a few), a learning rate that is too high "
    "(--base-lr), too many tokens for so little text (--vocab-size), or too few steps in an epoch (--max-duration)."
)


class DevProgress:
    """It holds a bounded sample of dev in memory."""

    def __init__(
        self,
        exp_dir: Path,
        dev_manifests: Sequence[Path],
        num_epochs: int,
        warm_step: int,
        is_mid_epoch: bool = False,
        front_end: FrontEnd = TrainedModel.front_end,
    ) -> None:
        self._exp_dir, self._num_epochs = exp_dir, num_epochs
        self._features: dict[str, Tensor] = {}
        self._texts: dict[str, str] = {}
        table = CutTable.read(*dev_manifests)
        for row in range(0, len(table), max(math.ceil(sum(table.seconds) / _MOST_SECONDS), 1)):
            with suppress(Exception):  # validation names a cut that does not load; each backend has its own errors
                features = front_end.of_cut(deserialize_cut(table.cut(row)))
                if (text := table.texts[row]) and features.isfinite().all() and table.seconds[row] <= _MOST_SECONDS:
                    self._features[table.ids[row]], self._texts[table.ids[row]] = features, text
        self._of_last_epoch: Percent = None
        self._metric = choose_metric(self._texts.values())
        self._overdue_at = max(_WARM_UPS_TO_WAIT * warm_step, _FEWEST_STEPS_TO_WAIT)
        self._began, self._epochs_timed, self._has_warned = time.monotonic(), 0, False
        self._is_mid_epoch = is_mid_epoch

    def before_finetuning(self, model: TrainedModel | None) -> Percent:
        if percent := self._measure(model, epoch=0, step=0):
            log.info(f"Before fine-tuning: dev {self._shown(percent)}, on {plural(len(self._texts), 'utterance')}.")
        self._began = time.monotonic()
        return percent

    def after_epoch(self, model: TrainedModel | None, epoch: int, step: int) -> Percent:
        """`model` is None if it is of a kind that only its own scripts can decode."""
        percent = self._of_last_epoch = self._measure(model, epoch, step)
        dev = f"dev {self._shown(percent)}; " if percent else ""
        log.info(f"Epoch {epoch} of {self._num_epochs}: {dev}{self._time_left(epoch)}.")
        if percent and step >= self._overdue_at and not self._has_warned and self._is_stuck(percent, step):
            log.warning(f"After {step:,} steps the model still recognises next to nothing. {_LIKELY_CAUSES}")
            self._has_warned = True
        return percent

    def choose_epochs(self, model_with: Callable[[Average], TrainedModel]) -> None:
        tried: dict[int, dict[str, float]] = {}

        def errors(average: Average) -> dict[str, float]:
            known = self._of_last_epoch if len(average.paths) == 1 else None
            return tried.setdefault(average.count, known or self._errors_of(model_with(average)))

        if self._texts and (best := Experiment(self._exp_dir).choose_average(errors)):
            log.info(f"Dev chooses --epoch {best.epoch} --avg {best.count}, with {self._shown(tried[best.count])}.")
            if before := read_history(self._exp_dir).before_finetuning:
                log.info(f"Before fine-tuning, dev had {self._shown(before.percent)}.")

    def _is_stuck(self, percent: dict[str, float], step: int) -> bool:
        halfway = [point for point in read_history(self._exp_dir).dev if point.step <= step / 2]
        now, then = min(percent.values()), min((min(point.percent.values()) for point in halfway), default=0)
        return now >= max(USELESS_PERCENT, min(then, 100) - _POINTS_OF_PROGRESS)

    def _time_left(self, epoch: int) -> str:
        epochs_left = self._num_epochs - epoch
        if self._is_mid_epoch:  # the rest of an epoch does not tell how long a whole one takes
            self._began, self._is_mid_epoch = time.monotonic(), False
            return f"{plural(epochs_left, 'epoch')} left"
        self._epochs_timed += 1
        return f"{timedelta(seconds=round((time.monotonic() - self._began) / self._epochs_timed * epochs_left))} left"

    def _shown(self, percent: dict[str, float]) -> str:
        return f"{self._metric.upper()} " + ", ".join(f"{rate:.1f}% ({head})" for head, rate in percent.items())

    def _measure(self, model: TrainedModel | None, epoch: int, step: int) -> Percent:
        if not model or not self._texts:
            return None
        percent = self._errors_of(model)
        History(self._exp_dir).dev_errors(step, epoch, self._metric, percent)
        return percent

    @activity.doing(activity.VALIDATING)
    def _errors_of(self, model: TrainedModel) -> dict[str, float]:
        """With the greedy search of each head. It leaves no trace in the model or the random streams."""
        with undisturbed(model.module, training=False):
            decoder = Decoder(model, SearchOptions())
            return {METHODS[method]: self._percent(decoder, method) for method in decoder.methods(())}

    def _percent(self, decoder: Decoder, method: str) -> float:
        def recognize(names: Sequence[str]) -> dict[str, str]:
            found = decoder.recognize([self._features[name] for name in names], method)
            return {name: each.text for name, each in zip(names, found, strict=True)}

        names, hypotheses = sorted(self._features, key=lambda name: len(self._features[name])), dict[str, str]()
        for start in range(0, len(names), _AT_A_TIME):
            for _, found in in_halves(recognize, names[start : start + _AT_A_TIME]):
                hypotheses |= {} if isinstance(found, Exception) else found  # what fails counts as deleted
            activity.advanced()
        scored = align(self._texts, hypotheses, {}, self._metric)
        return round(100 * sum(each.errors for each in scored) / max(sum(each.ref_units for each in scored), 1), 2)
