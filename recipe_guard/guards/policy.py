"""How much a guard tolerates."""

from dataclasses import dataclass

from recipe_guard.common.budget import DEFAULT_MAX_REJECTED


@dataclass(frozen=True)
class Policy:
    """When a `Guard` stops the run."""

    on_bad_batch: str = "skip"  # "skip" trains on the rest of the batch; "raise" stops at the first fault
    max_rejected: float = DEFAULT_MAX_REJECTED  # share of a split's utterances or hours; 1 never stops
    max_failed_steps: int = 10  # in a row
    max_saved_mb: float = 500.0  # of offending batches on disk

    def __post_init__(self) -> None:
        if self.on_bad_batch not in ("skip", "raise"):
            raise ValueError(f"on_bad_batch is {self.on_bad_batch!r}; it must be 'skip' or 'raise'.")
        if not 0 <= self.max_rejected <= 1:
            raise ValueError(f"max_rejected is {self.max_rejected}; it must be a share from 0 to 1.")
        if self.max_failed_steps < 1:
            raise ValueError(f"max_failed_steps is {self.max_failed_steps}; it must be 1 or more.")
