"""What a user can ask of the commands that put a model to use. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.options import EXISTING_FILE, EXISTING_FOLDER, POSITIVE, option


@dataclass(frozen=True)
class ModelSources:
    """For an experiment folder that does not say."""

    bpe_model: Path | None = option(None, EXISTING_FILE, "Must be the model's. [default: the one that EXP names]")
    icefall_recipe: Path | None = option(
        None, EXISTING_FOLDER, "The folder with the train.py of an icefall model. [default: the one that EXP names]"
    )


@dataclass(frozen=True)
class SegmentOptions:
    max_segment_duration: float = option(10.0, POSITIVE, "Seconds. Only a single word can be longer.")
    gap_cost: float = option(8.0, POSITIVE, "In nats, to leave a stretch out. Raise it to trust the transcript more.")
