"""The parts of a script's schedule that it has no flag for."""

import logging

from lhotse.dataset import SpecAugment

from recipe_guard.common.history import read_history
from recipe_guard.plugin.options import ExecOptions
from recipe_guard.plugin.script.loaders import holder_of
from recipe_guard.plugin.script.patching import Arguments
from recipe_guard.plugin.train.run_state import RunState

log = logging.getLogger(__name__)

_WARM_STEPS = ("warm_step", "model_warm_step")  # over which the pruned loss comes in
_EDEN_SHARE = 0.25  # of those steps: 500 of 2,000 in the recipes
_ALIGNED_PERCENT = 50.0  # with fewer errors on dev, a model has found its alignments


class WarmUp:
    def __init__(self, options: ExecOptions) -> None:
        self._warm_step = options.warm_step
        self._first_masked_epoch = options.spec_aug_start_epoch or 1
        self._last_unmasked_epoch = self._first_masked_epoch - 1 + (options.spec_aug_wait_epochs or 0)
        self._masking_odds: dict[SpecAugment, float] = {}

    def before_epoch(self, state: RunState, arguments: Arguments) -> None:
        """`arguments` are those of `train_one_epoch`."""
        if self._warm_step:
            state.params.update({name: self._warm_step for name in _WARM_STEPS if name in state.params})
            if hasattr(scheduler := arguments.get("scheduler"), "warmup_batches"):
                vars(scheduler)["warmup_batches"] = _EDEN_SHARE * self._warm_step
        if self._last_unmasked_epoch and "train_dl" in arguments:
            dataset, is_masked = holder_of(arguments["train_dl"]).dataset, self._is_masked(state)
            # The loader's workers are forked anew for each epoch, and so see this.
            for transform in getattr(getattr(dataset, "dataset", dataset), "input_transforms", ()):
                if isinstance(transform, SpecAugment):
                    usual = self._masking_odds.setdefault(transform, transform.p)
                    transform.p = usual if is_masked else 0.0

    def _is_masked(self, state: RunState) -> bool:
        """When a Zipformer finds its alignments is down to chance, and masks before then cost it many epochs."""
        epoch, ranks = state.params["cur_epoch"], state.rules.ranks
        if not self._first_masked_epoch <= epoch <= self._last_unmasked_epoch:
            return bool(epoch > self._last_unmasked_epoch)
        dev = read_history(state.exp_dir).dev if ranks.rank == 0 else []
        best = min((rate for point in dev if point.epoch < epoch for rate in point.percent.values()), default=0.0)
        if is_waiting := best >= _ALIGNED_PERCENT:
            log.info(f"Epoch {epoch} has no SpecAugment: dev has not yet been under {_ALIGNED_PERCENT:.0f}%.")
        return not any(ranks.gather(is_waiting))
