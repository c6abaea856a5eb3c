"""Opening an experiment folder, whichever kind of model was trained in it."""

from pathlib import Path

from recipe_guard.decode.options import Averaging
from recipe_guard.decode.trained_conformer import TrainedConformer
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.options import ModelSources
from recipe_guard.models import checkpoints


def load_model(exp_dir: Path, averaging: Averaging, sources: ModelSources | None = None) -> TrainedModel:
    """On the CPU, with the weights that the run's decoding stage used."""
    sources = sources or ModelSources()
    if checkpoints.is_icefalls(exp_dir / f"epoch-{checkpoints.last_epoch(exp_dir)}.pt"):
        from recipe_guard.plugin.trained.icefall_model import IcefallModel

        return IcefallModel.load(exp_dir, averaging, sources.bpe_model, sources.icefall_recipe)
    return TrainedConformer.load(exp_dir, averaging, sources.bpe_model)
