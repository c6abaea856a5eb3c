"""The weights that a script's model starts from, by `--finetune-from` or by the script's own finetune.py."""

from collections.abc import Callable
from typing import Any

from recipe_guard.models.initial_weights import load_initial_weights, warn_of_random_parts
from recipe_guard.models.options import Finetuning
from recipe_guard.plugin.base_model import base_weights
from recipe_guard.plugin.script.patching import Arguments
from recipe_guard.plugin.script.recipe_model import unwrapped


def start_from_base(finetuning: Finetuning, arguments: Arguments) -> None:
    """`arguments` are those of the first `train_one_epoch`."""
    model = unwrapped(arguments["model"])
    load_initial_weights(model, base_weights(finetuning), finetuning.checkpoint, finetuning.new_tokenizer)
    if (average := arguments.get("model_avg")) is not None:
        average.load_state_dict(model.state_dict())


def report_random_parts(load_model_params: Callable[..., Any], arguments: Arguments) -> Any:
    """finetune.py's `--init-modules encoder` leaves `encoder_embed` as it was, and does not say so."""
    model = arguments["model"]
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    returned = load_model_params(**arguments)
    warn_of_random_parts(before, [name for name, weight in model.named_parameters() if not weight.equal(before[name])])
    return returned
