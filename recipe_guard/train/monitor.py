"""Loss lines in the log, and curves in the run's history and in TensorBoard."""

import logging
import sys
from pathlib import Path
from typing import Any, Literal

from recipe_guard.common.feasibility import SUBSAMPLING
from recipe_guard.common.history import History
from recipe_guard.guards.results import Result, add_up

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, tensorboard_dir: Path | None, first_step: int, exp_dir: Path | None) -> None:
        """Only rank 0 names folders."""
        self._recent: list[Result] = []
        self._history = History(exp_dir) if exp_dir else None
        if self._history:
            self._history.started(first_step)
        self._writer: Any = None
        if tensorboard_dir:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(tensorboard_dir), purge_step=first_step)

    def add(self, result: Result) -> None:
        self._recent.append(result)

    def show_training(self, place: str, step: int, learning_rate: float) -> None:
        total, self._recent = add_up(self._recent), []
        if total.frames:
            log.info(f"{place}, {self._show('train', total, step, learning_rate)}, lr: {learning_rate:.2e}")
            self._plot("train/learning_rate", learning_rate, step)

    def show_validation(self, place: str, step: int, total: Result) -> None:
        if total.loss == float("inf") or not total.frames:
            log.warning(f"{place}, validation: no loss, because the model or every utterance failed on dev.")
        else:
            log.info(f"{place}, validation: {self._show('valid', total, step)}")

    def close(self) -> None:
        if self._history:
            self._history.ended(sys.exception())  # that which is leaving the `with` block, if any
        if self._writer:
            self._writer.close()

    def _show(
        self, kind: Literal["train", "valid"], total: Result, step: int, learning_rate: float | None = None
    ) -> str:
        # Per frame of the encoder's output, as icefall reports them.
        per_frame = {name: value * SUBSAMPLING / total.frames for name, value in total.info.items()}
        if self._history:
            self._history.losses(kind, step, per_frame, learning_rate)
        for name, value in per_frame.items():
            self._plot(f"{kind}/{name}", value, step)
        losses = ", ".join(f"{name}={value:.4g}" for name, value in per_frame.items())
        return f"[{losses}, over {total.utterances:,} utterances]"

    def _plot(self, name: str, value: float, step: int) -> None:
        if self._writer:
            try:
                self._writer.add_scalar(name, value, step)
            except OSError as error:  # a plot is not worth a run
                log.warning(f"TensorBoard's curves end here: {error.strerror}.")
                self._writer = None
