"""Writing checkpoints: atomic, never non-finite, and tied to their tokenizer and features."""

from dataclasses import asdict
from pathlib import Path

import torch

from recipe_guard.common.features import FEATURE_SETTINGS
from recipe_guard.common.files import FORMAT_VERSION, digest, write_bytes, write_json
from recipe_guard.guards.finite_checkpoint import require_finite, save_whole
from recipe_guard.models.asr_model import AsrModel
from recipe_guard.models.checkpoints import RUN_FILE, Checkpoint
from recipe_guard.models.settings import ModelSettings
from recipe_guard.models.tokenizer import Tokenizer


def write_run(exp_dir: Path, settings: ModelSettings, tokenizer: Tokenizer, seed: int, precision: str) -> None:
    """What it takes to transcribe without the data, or to replay a batch saved before the first checkpoint."""
    write_bytes(exp_dir / "bpe.model", tokenizer.model)
    write_json(exp_dir / RUN_FILE, {"model_settings": asdict(settings), "seed": seed, "precision": precision})


def save(path: Path, model: AsrModel, tokenizer: Tokenizer, training_state: Checkpoint) -> None:
    checkpoint = {
        "model": model.state_dict(),
        **training_state,
        "format_version": FORMAT_VERSION,
        "model_settings": asdict(model.settings),
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "features_fingerprint": digest(FEATURE_SETTINGS),
    }
    require_finite(checkpoint, path)
    save_whole(checkpoint, path, torch.save)
