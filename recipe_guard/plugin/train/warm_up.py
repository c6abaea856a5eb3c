"""The parts of a script's schedule that it has no flag for."""

from typing import Any

from lhotse.dataset import SpecAugment

from recipe_guard.plugin.options import ExecOptions
from recipe_guard.plugin.script.loaders import holder_of
from recipe_guard.plugin.script.patching import Arguments

_WARM_STEPS = ("warm_step", "model_warm_step")  # over which the pruned loss comes in
_EDEN_SHARE = 0.25  # of those steps: 500 of 2,000 in the recipes


class WarmUp:
    def __init__(self, options: ExecOptions) -> None:
        self._warm_step, self._first_masked_epoch = options.warm_step, options.spec_aug_start_epoch
        self._masking_odds: dict[SpecAugment, float] = {}

    def before_epoch(self, params: dict[str, Any], arguments: Arguments) -> None:
        """`arguments` are those of `train_one_epoch`."""
        if self._warm_step:
            params.update({name: self._warm_step for name in _WARM_STEPS if name in params})
            if hasattr(scheduler := arguments.get("scheduler"), "warmup_batches"):
                vars(scheduler)["warmup_batches"] = _EDEN_SHARE * self._warm_step
        if self._first_masked_epoch and "train_dl" in arguments:
            dataset = holder_of(arguments["train_dl"]).dataset
            # The loader's workers are forked anew for each epoch, and so see this.
            for transform in getattr(getattr(dataset, "dataset", dataset), "input_transforms", ()):
                if isinstance(transform, SpecAugment):
                    usual = self._masking_odds.setdefault(transform, transform.p)
                    transform.p = usual if params["cur_epoch"] >= self._first_masked_epoch else 0.0
