"""How much a guard tolerates."""

from dataclasses import dataclass

import click

from recipe_guard.common.options import COUNT, NOT_NEGATIVE, Number, option


@dataclass(frozen=True)
class Policy:
    """When a `Guard` stops the run."""

    on_bad_batch: str = option("skip", click.Choice(["skip", "raise"]), "Train on the rest of the batch, or stop.")
    max_rejected: float = option(
        0.05, Number(0, 1), "Stop when a split loses more than this share of its utterances or hours. 1 never stops."
    )
    max_failed_steps: int = option(10, COUNT, "In a row, before stopping.")
    max_saved_mb: float = option(500.0, NOT_NEGATIVE, "Disk for saved batches.")
    max_rollbacks: int = option(
        0, click.IntRange(0), "Times to go back to a healthy state when the model diverges, before stopping.", default=3
    )

    def __post_init__(self) -> None:
        if self.on_bad_batch not in ("skip", "raise"):
            raise ValueError(f"on_bad_batch is {self.on_bad_batch!r}; it must be 'skip' or 'raise'.")
        if not 0 <= self.max_rejected <= 1:
            raise ValueError(f"max_rejected is {self.max_rejected}; it must be a share from 0 to 1.")
        if self.max_failed_steps < 1:
            raise ValueError(f"max_failed_steps is {self.max_failed_steps}; it must be 1 or more.")
        if self.max_rollbacks < 0:
            raise ValueError(f"max_rollbacks is {self.max_rollbacks}; it must be 0 or more.")
