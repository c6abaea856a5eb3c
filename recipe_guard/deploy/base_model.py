"""The model that a fine-tuned one started from, so that the two can be scored side by side."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.experiment import checkpoints
from recipe_guard.experiment.checkpoints import Average, Checkpoint
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.published import locate

log = logging.getLogger(__name__)

# How the names of a head's weights begin, in our models and in icefall's.
_WEIGHTS_OF_HEAD = {"ctc": ("ctc",), "transducer": ("transducer", "decoder", "joiner", "simple_")}


def base_name(exp_dir: Path) -> str:
    record = Experiment(exp_dir).provenance().base or {}
    return str(record.get("hub_id") or record.get("from"))


def wind_back(model: TrainedModel, exp_dir: Path) -> TrainedModel | None:
    """Give the experiment's `model` the weights that its run began with. None if those could not transcribe."""
    experiment = Experiment(exp_dir)
    if not experiment.epochs() or not (record := experiment.provenance().base) or record.get("new_tokenizer"):
        return None
    try:
        if not (start := _first_weights(experiment, record)):
            return None
        weights = start.load()["model"]
    except RecipeError as error:
        log.warning(f"The model that {exp_dir} started from is not scored. {error}")
        return None
    own = model.module.state_dict()
    if not (heads := _whole_heads(model.heads, own.keys() - weights.keys())):
        return None
    model.module.train()  # LoRA's layers add to their weights in eval()
    model.module.load_state_dict(own | {name: weights[name] for name in own.keys() & weights.keys()})
    return replace(model, module=model.module.eval(), heads=heads, checkpoints=start.paths)


def _first_weights(experiment: Experiment, record: Json) -> Average | None:
    last = checkpoints.peek(experiment.epochs()[experiment.last_epoch()])
    if checkpoints.is_wav2vec2(last):
        return Average(0, 1, [experiment.root / checkpoints.START]) if last["keeps_head"] else None
    path = experiment.root / record["from"]
    finetuning = Finetuning(locate(path if path.exists() else record.get("hub_id", path)))
    if not experiment.provenance().started_from(finetuning.base(experiment.root) or {}):
        raise RecipeError(f"{finetuning.finetune_from} holds other weights now.")
    if _is_causal(last) != _is_causal(checkpoints.peek(finetuning.checkpoint)):
        raise RecipeError("Only one of the two is causal, so its weights would not give its own words here.")
    return finetuning.average()


def _is_causal(checkpoint: Checkpoint) -> bool:
    """Of our Conformer, which has the same weights either way."""
    return bool(checkpoint.get("model_settings", {}).get("causal"))


def _whole_heads(heads: tuple[str, ...], lacking: Collection[str]) -> tuple[str, ...]:
    """Those that need none of the weights that the base is `lacking`."""
    if any(name.startswith("encoder") for name in lacking):
        return ()
    return tuple(head for head in heads if not any(name.startswith(_WEIGHTS_OF_HEAD[head]) for name in lacking))
