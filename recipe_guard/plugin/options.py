"""What `recipe-guard exec` was asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

from recipe_guard.guards.policy import Policy


@dataclass(frozen=True)
class ExecOptions:
    script: Path
    backend: str = "auto"
    train_cuts: tuple[Path, ...] = ()
    dev_cuts: tuple[Path, ...] = ()
    test_cuts: Path | None = None
    limits: Path | None = None  # replaces the script's duration filter
    memory_limit: float | None = None  # GiB
    allow_missing: bool = False
    policy: Policy = field(default_factory=Policy)
