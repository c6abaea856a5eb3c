"""What comes of a batch: its `Outcome` on one rank, that rank's `Vote`, and the `Result` for the caller."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from recipe_guard.common.batch import Batch
from recipe_guard.common.budget import Amount
from recipe_guard.common.faults import Fault


@dataclass(frozen=True)
class Result:
    """Sums over the utterances that were used: this rank's for a step, all ranks' for validation."""

    loss: float = 0.0
    utterances: int = 0
    frames: int = 0  # of input
    info: dict[str, Any] = field(default_factory=dict)  # what the loss function returned beside the loss
    updated: bool = False  # the optimizer stepped


@dataclass
class Outcome:
    used: Batch | None = None  # the part of the batch that the gradient in the model comes from
    result: Result = field(default_factory=Result)
    faults: list[Fault] = field(default_factory=list)
    too_big: list[tuple[int, int]] = field(default_factory=list)  # (utterances, frames) that had to be split
    unused_parameters: frozenset[int] | None = None  # None: no gradient at all
    overflowed: bool = False  # only the fp16 scale was too high
    model_fault: str = ""  # a failure for which no utterance is to blame
    error: Exception | None = None  # the exception behind it
    fails_everything: bool = False  # valid data fails too


@dataclass
class Vote:
    """What a rank tells the others about its batches."""

    used: Amount = field(default_factory=Amount)
    loss: float = 0.0  # of those
    first_seen: Amount = field(default_factory=Amount)
    faults: list[Fault] = field(default_factory=list)
    recovered: list[str] = field(default_factory=list)  # rejected earlier, and valid now
    skipped: int = 0  # utterances, because the model failed
    unused_parameters: frozenset[int] | None = None
    overflowed: bool = False
    splits: int = 0
    failure: str = ""  # why the batch gave nothing
    stop: str = ""


def add_up(results: Iterable[Result]) -> Result:
    loss, utterances, frames, info = 0.0, 0, 0, dict[str, float]()
    for result in results:
        loss, utterances, frames = loss + result.loss, utterances + result.utterances, frames + result.frames
        for name, value in result.info.items():
            info[name] = info.get(name, 0.0) + float(value)
    return Result(loss, utterances, frames, info)
