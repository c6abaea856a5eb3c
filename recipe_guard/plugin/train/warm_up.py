"""How a script's run begins, where it has no flag for that: its first weights, warm-up, masks and augmentation."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lhotse.dataset import SpecAugment
from torch import nn

from recipe_guard.experiment.checkpoints import require_kind
from recipe_guard.experiment.finetuning import load_initial_weights, warn_of_random_parts
from recipe_guard.experiment.plan import epochs_to_align, masks_wait_for_dev
from recipe_guard.loading.augmentation.options import LIGHT_MASKS
from recipe_guard.models.transducer import expect_blank
from recipe_guard.plugin.options import ExecOptions
from recipe_guard.plugin.script.loaders import holder_of
from recipe_guard.plugin.script.patching import Arguments
from recipe_guard.plugin.script.recipe_model import unwrapped
from recipe_guard.plugin.train.augmenting import AugmentedDataset
from recipe_guard.plugin.train.run_state import RunState

_OUTPUT_LAYERS = re.compile(r"ctc_output(\.\d+)?|simple_am_proj|joiner(\.output_linear)?")
_WARM_STEPS = ("warm_step", "model_warm_step")  # over which the pruned loss comes in
_EDEN_SHARE = 0.25  # of those steps: 500 of 2,000 in the recipes
_SLOWNESS_OF_AUGMENTATION = 2  # it takes so many times the plain epochs to reach every utterance


def set_initial_weights(options: ExecOptions, arguments: Arguments) -> None:
    """`arguments` are those of the first `train_one_epoch`."""
    model, finetuning = unwrapped(arguments["model"]), options.finetuning
    if options.expect_blank:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and _OUTPUT_LAYERS.fullmatch(name):
                expect_blank(layer)
    if finetuning:
        require_kind(base := finetuning.average().load(), finetuning.checkpoint, ours=False)
        load_initial_weights(model, base["model"], finetuning.checkpoint, finetuning.new_tokenizer)
    if (options.expect_blank or finetuning) and (average := arguments.get("model_avg")) is not None:
        average.load_state_dict(model.state_dict())


def report_random_parts(load_model_params: Callable[..., Any], arguments: Arguments) -> Any:
    """finetune.py's `--init-modules encoder` leaves `encoder_embed` as it was, and does not say so."""
    model = arguments["model"]
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    returned = load_model_params(**arguments)
    warn_of_random_parts(before, [name for name, weight in model.named_parameters() if not weight.equal(before[name])])
    return returned


def augmented_share(epoch: int, plain_epochs: int) -> float:
    """A Zipformer that meets it all at once unlearns its alignments, and a short run does not find them again."""
    return min((epoch - plain_epochs) / (_SLOWNESS_OF_AUGMENTATION * plain_epochs), 1.0) if plain_epochs else 1.0


class WarmUp:
    def __init__(self, options: ExecOptions) -> None:
        self._warm_step = options.warm_step
        self._first_masked_epoch = options.spec_aug_start_epoch or 1
        self._last_unmasked_epoch = self._first_masked_epoch - 1 + (options.spec_aug_wait_epochs or 0)
        self._masking_odds: dict[SpecAugment, float] = {}
        self._augmenting = options.augmenting

    def before_epoch(self, state: RunState, arguments: Arguments) -> None:
        """`arguments` are those of `train_one_epoch`."""
        if self._warm_step:
            state.params.update({name: self._warm_step for name in _WARM_STEPS if name in state.params})
            if hasattr(scheduler := arguments.get("scheduler"), "warmup_batches"):
                vars(scheduler)["warmup_batches"] = _EDEN_SHARE * self._warm_step
        if "train_dl" not in arguments or (self._augmenting.augment is False and not self._last_unmasked_epoch):
            return
        # The loader's workers are forked anew for each epoch, and so see what is set here.
        loader, epoch, plain_epochs = arguments["train_dl"], state.params["cur_epoch"], self._plain_epochs(state)
        dataset, is_masked = holder_of(loader).dataset, epoch > plain_epochs
        ends_unmasked = state.params.get("num_epochs", math.inf) <= self._last_unmasked_epoch
        starts_at_once = self._augmenting.decided(ends_unmasked, None)
        if is_augmented := isinstance(dataset, AugmentedDataset) and bool(is_masked or starts_at_once):
            dataset.seed = state.params.get("seed"), epoch
            share = augmented_share(epoch, 0 if starts_at_once else plain_epochs)
            dataset.augmenter = replace(dataset.augmenter, share=share)
            if loader.num_workers:
                dataset.augmenter.before_forking()
        if self._last_unmasked_epoch:
            for transform in getattr(getattr(dataset, "dataset", dataset), "input_transforms", ()):
                if isinstance(transform, SpecAugment):
                    usual = self._masking_odds.setdefault(transform, transform.p)
                    transform.p = usual if is_masked else 0.0
                    vars(transform).update(LIGHT_MASKS if is_augmented else {})

    def _plain_epochs(self, state: RunState) -> int:
        """Those before the masks. While they wait for dev, that is the most that they would wait."""
        fewest, most, epoch = self._first_masked_epoch - 1, self._last_unmasked_epoch, state.params["cur_epoch"]
        if fewest < epoch <= most and masks_wait_for_dev(state.experiment, epoch, state.rules.ranks):
            return most
        return min(max(epochs_to_align(state.experiment, epoch, state.rules.ranks), fewest), most)
