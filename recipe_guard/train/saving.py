"""Writing checkpoints: atomic, never non-finite, and tied to their tokenizer and features."""

import errno
from dataclasses import asdict
from pathlib import Path

import torch

from recipe_guard.common.errors import TrainingStopped
from recipe_guard.common.features import FEATURE_SETTINGS
from recipe_guard.common.files import FORMAT_VERSION, atomic, digest, write_bytes, write_json
from recipe_guard.common.finite import non_finite_names
from recipe_guard.models.asr_model import AsrModel
from recipe_guard.models.checkpoints import RUN_FILE, Checkpoint
from recipe_guard.models.settings import ModelSettings
from recipe_guard.models.tokenizer import Tokenizer


def write_run(exp_dir: Path, settings: ModelSettings, tokenizer: Tokenizer, seed: int, precision: str) -> None:
    """What it takes to transcribe without the data, or to replay a batch saved before the first checkpoint."""
    write_bytes(exp_dir / "bpe.model", tokenizer.model)
    write_json(exp_dir / RUN_FILE, {"model_settings": asdict(settings), "seed": seed, "precision": precision})


def save(path: Path, model: AsrModel, tokenizer: Tokenizer, training_state: Checkpoint) -> None:
    weights = model.state_dict()
    if names := non_finite_names(weights) + non_finite_names({"the optimizer": training_state["optimizer"]}):
        raise TrainingStopped(
            f"The model diverged: {names[0]} is not finite, so {path.name} was not saved. Lower --base-lr."
        )
    identity = {
        "format_version": FORMAT_VERSION,
        "model_settings": asdict(model.settings),
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "features_fingerprint": digest(FEATURE_SETTINGS),
    }
    with atomic(path) as scratch:
        try:
            torch.save({"model": weights, **training_state, **identity}, scratch)
        except RuntimeError as error:  # how torch reports a failed write
            raise OSError(errno.ENOSPC, "could not write the checkpoint; the disk may be full", str(path)) from error
