"""Running a saved batch again, to find what is wrong with it."""

import logging
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.decode.trained_conformer import verify
from recipe_guard.experiment import checkpoints
from recipe_guard.experiment.folder import Experiment
from recipe_guard.guards.batch_checks import BatchChecks
from recipe_guard.guards.event_log import load_batch
from recipe_guard.guards.forward_backward import ForwardBackward, run_and_blame
from recipe_guard.guards.lengths import OutputFrames
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.runtime.devices import own_device
from recipe_guard.runtime.random_streams import seed_everything
from recipe_guard.train.objective import Objective
from recipe_guard.train.trainee import kind_of

log = logging.getLogger(__name__)


def replay_batch(path: Path, exp_dir: Path, backend: str) -> list[str]:
    """The faults, under the latest weights, or the first ones if the run saved no checkpoint."""
    batch, experiment = load_batch(path), Experiment(exp_dir)
    if not (run := experiment.read("run.json")):
        raise RecipeError(f"{exp_dir} holds no run of this recipe to take a model from. Name one with --exp-dir.")
    tokenizer, precision = Tokenizer.load(experiment.bpe_model), run["precision"]
    seed_everything(run["seed"])
    model = kind_of(run).module_of(run["model_settings"])
    settings, start = model.settings, exp_dir / checkpoints.START
    if latest := experiment.latest() or (start if checkpoints.is_wav2vec2(run) else None):
        checkpoint = checkpoints.with_frozen_weights(checkpoints.load(latest), latest)
        verify(latest, checkpoint, tokenizer, experiment.bpe_model, "Restore the run's own bpe.model.")
        checkpoints.load_weights(model, checkpoint["model"], latest)
    log.info(f"Replaying in {precision} on {latest or 'the initial weights'}.")

    with own_device() as device:
        model.to(device)
        output_frames = OutputFrames(model, model.encoder, settings.feature_dim)
        valid, faults = BatchChecks(settings.heads, tokenizer.encode, len(tokenizer), BLANK_ID, output_frames)(batch)
        findings = [f"{fault} [{fault.code}]" for fault in faults]
        if valid is not None:
            objective = Objective(model, settings.heads, tokenizer, backend, precision)
            objective.usual_frames = float(valid["supervisions"]["num_frames"].sum())  # keeps fp16 in range
            passes = ForwardBackward(model, objective)
            passes.begin_step()
            outcome = run_and_blame(passes, valid, 1.0)
            findings += [f"{fault} [{fault.code}]" for fault in outcome.faults]
            if outcome.model_fault:
                findings.append(outcome.model_fault)
    return findings
