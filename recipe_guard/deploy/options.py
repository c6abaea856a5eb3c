"""What a user can ask of the commands that put a model to use. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.options import EXISTING_FILE, EXISTING_FOLDER, option


@dataclass(frozen=True)
class ModelSources:
    """For an experiment folder that does not say."""

    bpe_model: Path | None = option(None, EXISTING_FILE, "Must be the model's. [default: the one that EXP names]")
    icefall_recipe: Path | None = option(
        None, EXISTING_FOLDER, "The folder with the train.py of an icefall model. [default: the one that EXP names]"
    )
