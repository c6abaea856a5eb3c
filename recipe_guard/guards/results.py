"""What a step or a validation gives back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from recipe_guard.common import batch as batches
from recipe_guard.guards.blame import Outcome


@dataclass(frozen=True)
class Result:
    """Sums over the utterances that were used: this rank's for a step, all ranks' for validation."""

    loss: float = 0.0
    utterances: int = 0
    frames: int = 0  # of input
    info: dict[str, Any] = field(default_factory=dict)  # what the loss function returned beside the loss
    updated: bool = False  # the optimizer stepped


def add_up(results: Iterable[Result]) -> Result:
    loss, utterances, frames, info = 0.0, 0, 0, dict[str, float]()
    for result in results:
        loss, utterances, frames = loss + result.loss, utterances + result.utterances, frames + result.frames
        for name, value in result.info.items():
            info[name] = info.get(name, 0.0) + float(value)
    return Result(loss, utterances, frames, info)


def result_of(outcome: Outcome, updated: bool = False) -> Result:
    if not outcome.batch:
        return Result(updated=updated)
    lengths = batches.as_list(outcome.batch["supervisions"]["num_frames"])
    return Result(outcome.result.loss, len(lengths), sum(lengths), outcome.result.info, updated)
