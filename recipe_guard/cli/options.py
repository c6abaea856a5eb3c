"""Option types, and the options that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from recipe_guard.common.budget import DEFAULT_MAX_REJECTED
from recipe_guard.common.feasibility import HEADS
from recipe_guard.data.options import ImportOptions
from recipe_guard.guards.policy import Policy

FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


class Number(click.FloatRange):
    """click lets NaN and infinity through any range."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class OrAuto(click.ParamType):  # type: ignore[type-arg]  # generic only in recent click
    """A value, or `auto`, which becomes None."""

    def __init__(self, inner: Any, name: str) -> None:
        self._inner, self.name = inner, f"{name}|auto"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return None if value == "auto" else self._inner.convert(value, param, ctx)


class Bounded(click.IntRange):
    """For bounds too wide to be worth showing in --help."""

    def _describe_range(self) -> str:
        return ""

    def fail(self, message: str, param: click.Parameter | None = None, ctx: click.Context | None = None) -> NoReturn:
        super().fail(f"It must be a whole number from {self.min} to {self.max}.", param, ctx)


SEED = Bounded(-(2**63), 2**64 - 1)
POSITIVE = Number(0, min_open=True)
NOT_NEGATIVE = Number(0)
COUNT = click.IntRange(1)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def switch(name: str, default: bool, help: str) -> Decorator:
    """A Kaldi-style boolean: `--name true`."""
    return click.option(name, type=bool, default=str(default).lower(), metavar="true|false", help=help)


def automatic(name: str, inner: Any, metavar: str, help: str) -> Decorator:
    return click.option(name, type=OrAuto(inner, metavar), default="auto", help=help)


data_dir = click.option("--data-dir", type=FOLDER, default="data", help="The prepared data.")
exp_dir = click.option("--exp-dir", type=FOLDER, default="exp", help="Checkpoints, logs and results.")
max_rejected = click.option(
    "--max-rejected",
    type=Number(0, 1),
    default=DEFAULT_MAX_REJECTED,
    help="Stop when a split loses more than this share of its utterances or hours. 1 never stops.",
)
max_overrun = click.option(
    "--max-overrun",
    type=NOT_NEGATIVE,
    default=ImportOptions.max_overrun,
    help="Clamp a segment that overruns by up to so many seconds.",
)
heads = click.option(
    "--model",
    "heads",
    type=click.Choice(list(HEADS)),
    default="both",
    callback=lambda ctx, param, value: HEADS[value],
    help="The heads in use.",
)
backend = click.option(
    "--backend", type=click.Choice(["auto", "k2", "builtin"]), default="auto", help="auto uses k2 if it imports."
)
on_bad_batch = click.option(
    "--on-bad-batch", type=click.Choice(["skip", "raise"]), default="skip", help="Train on the rest, or stop."
)
max_failed_steps = click.option(
    "--max-failed-steps", type=COUNT, default=Policy.max_failed_steps, help="In a row, before stopping."
)
max_saved_mb = click.option(
    "--max-saved-mb", type=NOT_NEGATIVE, default=Policy.max_saved_mb, help="Disk for saved batches."
)
memory_limit = click.option("--memory-limit", type=POSITIVE, metavar="GIB", help="Cap the CUDA memory of each rank.")
allow_missing = switch("--allow-missing", False, "Exit 0 even if utterances are missing. They still count.")
check_options = click.option("--check-options", is_flag=True, hidden=True)  # run.sh does, before it trains
allow_empty_text = switch("--allow-empty-text", False, "Keep train and dev utterances without words.")
