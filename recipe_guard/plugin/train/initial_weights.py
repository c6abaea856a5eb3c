"""The weights that a script's model starts from, by the options of `exec` or by the script's own finetune.py."""

import re
from collections.abc import Callable
from typing import Any

from torch import nn

from recipe_guard.models.initial_weights import load_initial_weights, warn_of_random_parts
from recipe_guard.models.transducer import expect_blank
from recipe_guard.plugin.base_model import base_weights
from recipe_guard.plugin.options import ExecOptions
from recipe_guard.plugin.script.patching import Arguments
from recipe_guard.plugin.script.recipe_model import unwrapped

_OUTPUT_LAYERS = re.compile(r"ctc_output(\.\d+)?|simple_am_proj|joiner(\.output_linear)?")


def set_initial_weights(options: ExecOptions, arguments: Arguments) -> None:
    """`arguments` are those of the first `train_one_epoch`."""
    model, finetuning = unwrapped(arguments["model"]), options.finetuning
    if options.expect_blank:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and _OUTPUT_LAYERS.fullmatch(name):
                expect_blank(layer)
    if finetuning:
        load_initial_weights(model, base_weights(finetuning), finetuning.checkpoint, finetuning.new_tokenizer)
    if (options.expect_blank or finetuning) and (average := arguments.get("model_avg")) is not None:
        average.load_state_dict(model.state_dict())


def report_random_parts(load_model_params: Callable[..., Any], arguments: Arguments) -> Any:
    """finetune.py's `--init-modules encoder` leaves `encoder_embed` as it was, and does not say so."""
    model = arguments["model"]
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    returned = load_model_params(**arguments)
    warn_of_random_parts(before, [name for name, weight in model.named_parameters() if not weight.equal(before[name])])
    return returned
