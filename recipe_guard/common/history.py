"""What a training run has done, for the report: its attempts, its losses and its memory scans.

All of it goes to `EXP/history.jsonl`, a row at a time, and only rank 0 should write. This module needs no torch:

    history = History(exp_dir)
    history.started(first_step)                      # each time that training starts or resumes
    history.scanned([Scanned(seconds=4.0, utterances=50, fitting=50)], chosen=False)
    history.losses("train", step, {"loss": 0.31}, learning_rate=1e-3)
    history.losses("valid", step, {"loss": 0.35})
    history.ended(error)                             # or None. An attempt that is killed has no ending

Steps count as the guard's events do. Nothing is rewritten: `read_history` drops the points that a resumed run went
back over, and passes over a line that a kill or a full disk cut short.
"""

import logging
import math
import os
import shlex
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson

from recipe_guard.common.files import FORMAT_VERSION, Json, check_format_version, numbered_lines

log = logging.getLogger(__name__)

HISTORY_FILE = "history.jsonl"


@dataclass(frozen=True)
class Scanned:
    """One batch that the memory scan tried."""

    seconds: float  # of its longest utterance
    utterances: int  # asked for
    fitting: int | None  # how many fit; None if the batch did not, and no smaller one was tried

    @property
    def fits(self) -> bool:
        return self.fitting is not None and self.fitting >= self.utterances


class History:
    def __init__(self, exp_dir: Path) -> None:
        self._path = Path(exp_dir) / HISTORY_FILE
        self._has_warned = False

    def started(self, first_step: int) -> None:
        self._append("start", step=first_step)

    def scanned(self, batches: Iterable[Scanned], chosen: bool) -> None:
        """`chosen`: training uses the sizes that fit. Otherwise it uses those asked for, and splits them if it must."""
        self._append("memory_scan", batches=[asdict(batch) for batch in batches], chosen=chosen)

    def losses(
        self,
        kind: Literal["train", "valid"],
        step: int,
        per_frame: Mapping[str, float],
        learning_rate: float | None = None,
    ) -> None:
        """The report draws the entry `loss`, or else the first."""
        losses = {name: float(value) for name, value in per_frame.items()}
        self._append(kind, step=step, losses=losses, learning_rate=learning_rate and float(learning_rate))

    def settings(self, parameters: int, base_lr: float | None, seed: int | None) -> None:
        """run.sh passes its command line on in the environment."""
        command = os.environ.get("RECIPE_GUARD_COMMAND") or shlex.join(sys.orig_argv)
        self._append("settings", command=_encodable(command), parameters=parameters, base_lr=base_lr, seed=seed)

    def dev_errors(self, step: int, epoch: int, metric: str, percent: Mapping[str, float]) -> None:
        """By head. Step 0 is before fine-tuning."""
        self._append("dev", step=step, epoch=epoch, metric=metric, percent=percent)

    def ended(self, error: BaseException | None) -> None:
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        reason = None if error is None or is_clean_exit else str(error) or type(error).__name__
        self._append("end", error=reason and _encodable(reason))

    def _append(self, kind: str, **fields: Any) -> None:
        row = {"kind": kind, **fields, "time": time.time(), "format_version": FORMAT_VERSION}
        line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                is_torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
                file.write(b"\n" + line if is_torn else line)
        except OSError as error:  # a plot is not worth a run
            if not self._has_warned:
                log.warning(f"Could not add to {self._path}: {error.strerror}.")
            self._has_warned = True


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class Settings(NamedTuple):
    command: str
    parameters: int
    base_lr: float | None
    seed: int | None


class DevPoint(NamedTuple):
    step: int
    epoch: int
    metric: str
    percent: dict[str, float]  # by head


class Point(NamedTuple):
    step: int
    losses: dict[str, float]  # NaN where one was not finite
    learning_rate: float | None

    @property
    def loss(self) -> float:
        return self.losses.get("loss", next(iter(self.losses.values()), math.nan))


@dataclass
class Past:
    """A history as it stands. The ending and the scan are the latest attempt's."""

    train: list[Point] = field(default_factory=list)
    valid: list[Point] = field(default_factory=list)
    dev: list[DevPoint] = field(default_factory=list)
    settings: Settings | None = None
    first_steps: list[int] = field(default_factory=list)  # of each attempt
    scan: list[Scanned] = field(default_factory=list)
    scan_chose_sizes: bool = False
    trained_until: float = 0.0  # the Unix time of the last training loss
    ended_at: float = 0.0  # 0 while it runs, and if it was killed
    error: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.ended_at > 0

    @property
    def before_finetuning(self) -> DevPoint | None:
        return next((point for point in self.dev if point.step == 0), None)

    def add(self, row: Json) -> None:
        match row["kind"]:
            case "start":
                first = int(row["step"])
                self.train = [point for point in self.train if point.step < first]
                self.valid = [point for point in self.valid if point.step < first]
                self.dev = [point for point in self.dev if point.step < first and first > 1]
                self.first_steps = [*(step for step in self.first_steps if step < first), first]
                self.ended_at, self.error = 0.0, None
            case "train" | "valid":
                losses = {name: math.nan if value is None else float(value) for name, value in row["losses"].items()}
                getattr(self, row["kind"]).append(Point(int(row["step"]), losses, row["learning_rate"]))
                if row["kind"] == "train":
                    self.trained_until = float(row["time"])
            case "dev":
                percent = {str(head): float(rate) for head, rate in row["percent"].items()}
                self.dev.append(DevPoint(int(row["step"]), int(row["epoch"]), str(row["metric"]), percent))
            case "settings":
                self.settings = Settings(*(row[name] for name in Settings._fields))
            case "memory_scan":
                self.scan, self.scan_chose_sizes = list(map(_scanned, row["batches"])), bool(row["chosen"])
            case "end":
                self.ended_at, self.error = float(row["time"]), row["error"] and str(row["error"])


def _scanned(batch: Json) -> Scanned:
    fitting = batch["fitting"]
    return Scanned(float(batch["seconds"]), int(batch["utterances"]), None if fitting is None else int(fitting))


def read_history(exp_dir: Path) -> Past:
    path, past = exp_dir / HISTORY_FILE, Past()
    for _, line in numbered_lines(path) if path.exists() else ():
        try:
            row = orjson.loads(line)
        except orjson.JSONDecodeError:
            continue
        check_format_version(row["format_version"], path)
        past.add(row)
    return past
