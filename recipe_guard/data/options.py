"""What a user can ask of preparation."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from recipe_guard.common.options import EXISTING_FOLDER, NOT_NEGATIVE, POSITIVE, automatic, option, switch

CASES = {"false": None, "true": "upper", "upper": "upper", "lower": "lower"}


def _pipes_option() -> Any:
    help = "Run the commands in wav.scp and in manifests. auto runs only decoders of audio."
    return automatic(click.BOOL, "true|false", help)


@dataclass(frozen=True)
class AudioOptions:
    allow_pipes: bool | None = _pipes_option()
    pipe_timeout: float = option(600.0, POSITIVE, "Seconds that one command may take.")
    max_recording_hours: float = option(12.0, POSITIVE, "Refuse a longer recording.")


@dataclass(frozen=True)
class ImportOptions:
    audio_root: Path | None = option(None, EXISTING_FOLDER, "Where relative audio paths start.")
    channel: int | None = option(None, click.IntRange(0), "The channel to use, from 0. [default: mix them down]")
    max_overrun: float = option(0.1, NOT_NEGATIVE, "Clamp a segment that overruns by up to so many seconds.")
    allow_empty_text: bool = switch(False, "Keep train and dev utterances without words.")
    normalize_case: str | None = option(
        None,
        click.Choice(["auto", *CASES]),
        "Fold case and drop punctuation. auto does so only for a wav2vec2 that --finetune-from names, to its case.",
        flag="--normalize-text",
        default="auto",
        callback=lambda _, __, name: CASES.get(name, name),
    )
    audio: AudioOptions = field(default_factory=AudioOptions)


@dataclass(frozen=True)
class ImportForModelOptions(ImportOptions):
    """For a set that a trained model is to read."""

    normalize_case: str | None = option(
        "auto",
        click.Choice(["auto", *CASES]),
        "Fold case and drop punctuation. auto does as was done to the model's training text.",
        flag="--normalize-text",
        callback=lambda _, __, name: CASES.get(name, name),
    )
    allow_empty_text: bool = option(True, bool, "Only train and dev ever lose such utterances.", hidden=True)


@dataclass(frozen=True)
class FbankOptions:
    perturb_speed: bool = switch(False, "Also train on copies at 0.9 and 1.1 times the speed.")
    shar: bool = switch(False, "If train came as Shar, leave its data in its shards.")
    allow_overlap: bool = switch(False, "Keep in train the audio that dev or a test set has too.")
    allow_pipes: bool | None = _pipes_option()
