"""What a user can ask of `recipe-guard exec`."""

from dataclasses import dataclass, field
from pathlib import Path

import click

from recipe_guard.common.options import COUNT, EXISTING_FILE, OrAuto, automatic, option, switch
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.guards.options import StepOptions
from recipe_guard.loading.augmentation.options import AugmentOptions
from recipe_guard.scoring.options import CoverageOptions


@dataclass(frozen=True, kw_only=True)
class PluginOptions(StepOptions):
    accelerate: bool | None = automatic(
        click.BOOL,
        "true|false",
        "Replace an icefall recipe's costly parts with faster equals. auto is true, but for `exec` on a CPU.",
        harmless=True,
    )
    allow_pipes: bool | None = automatic(
        click.BOOL, "true|false", "Run the commands in a script's manifests. auto runs only decoders.", harmless=True
    )

    def is_accelerated(self) -> bool:
        import torch

        return torch.cuda.is_available() if self.accelerate is None else self.accelerate


@dataclass(frozen=True, kw_only=True)
class ScriptAugmentOptions(AugmentOptions):
    """A script trains as it is written, unless the user asks."""

    augment: bool | None = option(
        False,
        OrAuto(click.BOOL, "true|false"),
        "Vary speed, level, room, noise and band. auto starts with SpecAugment, true at once.",
        default="false",
    )


@dataclass(frozen=True, kw_only=True)
class ExecOptions(CoverageOptions, PluginOptions):
    # The names of these files are harmless. The cuts that training gets from them count.
    train_cuts: tuple[Path, ...] = option((), EXISTING_FILE, "Train on these instead. May be repeated.", harmless=True)
    dev_cuts: tuple[Path, ...] = option((), EXISTING_FILE, "Validate on these instead. May be repeated.", harmless=True)
    test_cuts: Path | None = option(None, EXISTING_FILE, "Decode these instead.", harmless=True)
    limits: Path | None = option(
        None, EXISTING_FILE, "A limits.json, in place of the recipe's duration filter.", harmless=True
    )
    warm_step: int | None = option(None, COUNT, "Steps of warm-up, in place of the script's own.", metavar="N")
    spec_aug_start_epoch: int | None = option(None, COUNT, "The first epoch with SpecAugment.", metavar="N")
    spec_aug_wait_epochs: int | None = option(
        None, COUNT, "Put SpecAugment off by up to so many epochs, until dev is under 50% (--progress).", metavar="N"
    )
    augmenting: ScriptAugmentOptions = field(default_factory=ScriptAugmentOptions)
    expect_blank: bool = switch(False, "Start a new model's output layers with a bias for blank.")
    modified_loss: bool = switch(False, "Train the transducer so that a token takes a frame, as in the searches.")
    finetuning: Finetuning = field(default_factory=Finetuning)
    progress: bool = option(
        False, bool, "Show the error rate on --dev-cuts and the time left, and not the script's log.", is_flag=True
    )
    scan_only: bool = option(
        False, bool, "Find how large a batch can be, and end.", harmless=True, is_flag=True, hidden=True
    )
