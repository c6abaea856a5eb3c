"""What a user can ask of augmentation, with either trainer."""

from dataclasses import dataclass
from pathlib import Path

import click

from recipe_guard.common.options import EXISTING_FOLDER, automatic, option

# SpecAugment's sizes beside augmentation, whose noise and narrow band hide much already.
LIGHT_MASKS = {"features_mask_size": 12, "frames_mask_size": 20, "max_frames_mask_fraction": 0.1}


@dataclass(frozen=True, kw_only=True)
class AugmentOptions:
    augment: bool | None = automatic(
        click.BOOL, "true|false", "Vary speed, level, room, noise and band. auto starts with SpecAugment, true at once."
    )
    noise: tuple[Path, ...] = option((), EXISTING_FOLDER, "Recorded noises to augment with too. May be repeated.")
    rir: tuple[Path, ...] = option((), EXISTING_FOLDER, "Impulse responses of rooms, likewise.")

    def __post_init__(self) -> None:
        if self.augment is False and (self.noise or self.rir):
            raise click.UsageError("--noise and --rir need --augment auto or true.")

    def decided(self, is_short: bool, so_far: bool | None) -> bool | None:
        """`--augment` for a run that has had `so_far`. Under auto it goes on as it began."""
        if self.augment is not None:
            return self.augment
        # The user's recordings must be heard, and a short run never starts SpecAugment.
        return True if (self.noise or self.rir) and (is_short or so_far is False) else so_far
