"""What a user can ask of the recipe's own trainer."""

from dataclasses import dataclass, field

import click

from recipe_guard.common.options import COUNT, POSITIVE, Folders, Number, automatic, heads_option, option, switch
from recipe_guard.data.layout import DEFAULT_BUFFER_SIZE
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.guards.options import RunOptions, StepOptions
from recipe_guard.loading.augmentation.options import AugmentOptions


@dataclass(frozen=True, kw_only=True)
class TrainOptions(StepOptions, RunOptions, Folders):
    heads: tuple[str, ...] = heads_option()
    finetuning: Finetuning = field(default_factory=Finetuning)
    causal: bool | None = automatic(
        click.BOOL, "true|false", "Train a model that streams. auto is false, or as in --finetune-from."
    )
    num_buckets: int = option(30, COUNT, "At most; a small corpus gets fewer.")
    shar: bool = switch(False, "Stream train from the shards of `recipe-guard prepare --shar true`.")
    buffer_size: int = option(DEFAULT_BUFFER_SIZE, COUNT, "Cuts that a reader of shards shuffles.")
    base_lr: float | None = automatic(POSITIVE, "RATE", "The peak learning rate.")
    warm_step: int | None = automatic(click.IntRange(0), "N", "Steps of warm-up.")
    lr_epochs: float | None = automatic(POSITIVE, "N", "Let the rate fall as 1/epoch after so many epochs.")
    dropout: float = option(0.1, Number(0, 1, max_open=True), "In the encoder and the transducer's decoder.")
    frozen_layers: int | None = automatic(
        click.IntRange(0), "N", "The lower layers of a wav2vec2 that stay as they are. auto goes by hours and device."
    )
    augmenting: AugmentOptions = field(default_factory=AugmentOptions)
    enable_spec_aug: bool = switch(True, "Apply SpecAugment.")
    num_workers: int | None = automatic(
        click.IntRange(0), "N", "Loader processes: up to 8 beside a GPU, else none.", harmless=True
    )
    log_interval: int = option(100, COUNT, "Steps between loss lines.", harmless=True)
    valid_interval: int = option(3000, COUNT, "Steps between validations within an epoch.", harmless=True)
    tensorboard: bool = switch(True, "Write curves to EXP/tensorboard.", harmless=True)
    guards: bool = switch(True, "Check each step. The limits apply either way.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finetuning.is_wav2vec2:
            self.require_fit_for_wav2vec2()

    def require_fit_for_wav2vec2(self) -> None:
        asked = {"--size": self.size, "--lr-epochs": self.lr_epochs, "--causal true": self.causal}
        asked["--model transducer"] = "ctc" not in self.heads
        if flag := next(filter(asked.get, asked), None):
            raise click.UsageError(f"{flag} is for the recipe's Conformer, and not for a model of wav2vec2's kind.")
