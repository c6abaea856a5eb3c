"""What a user can ask of `recipe-guard exec`."""

from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.options import EXISTING_FILE, option
from recipe_guard.guards.options import StepOptions
from recipe_guard.scoring.options import CoverageOptions


@dataclass(frozen=True, kw_only=True)
class ExecOptions(CoverageOptions, StepOptions):
    train_cuts: tuple[Path, ...] = option((), EXISTING_FILE, "Train on these instead. May be repeated.")
    dev_cuts: tuple[Path, ...] = option((), EXISTING_FILE, "Validate on these instead. May be repeated.")
    test_cuts: Path | None = option(None, EXISTING_FILE, "Decode these instead.")
    limits: Path | None = option(None, EXISTING_FILE, "A limits.json, in place of the recipe's duration filter.")
