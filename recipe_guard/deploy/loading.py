"""Opening a folder, whichever kind of model it holds."""

from pathlib import Path

from recipe_guard.decode.options import ModelOptions
from recipe_guard.decode.trained_conformer import TrainedConformer
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.decode.trained_wav2vec2 import TrainedWav2Vec2
from recipe_guard.deploy.export.exported_model import ExportedModel
from recipe_guard.experiment.published import folder_of
from recipe_guard.plugin.trained.icefall_model import IcefallModel

# The first that knows the folder loads it. The last takes any folder, and says what it lacks.
KINDS: tuple[type[TrainedModel], ...] = (ExportedModel, TrainedWav2Vec2, IcefallModel, TrainedConformer)


def load_model(folder: Path, options: ModelOptions | None = None) -> TrainedModel:
    """On the CPU. By default it has the weights that the run's decoding stage used."""
    folder = folder_of(folder)
    return next(kind for kind in KINDS if kind.is_in(folder)).load(folder, options or ModelOptions())
