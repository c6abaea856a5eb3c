"""Fitting a recipe's schedules, which are made for some 1,000 hours, to a smaller corpus or to fine-tuning."""

import math
from dataclasses import dataclass

from recipe_guard.common import sizing
from recipe_guard.plugin.script.flags import Flags

_RECIPES_OWN_HOURS = 900  # from here on, nothing is changed
_RECIPES_OWN_EPOCHS = 30
_RECIPES_OWN_WARM_STEP = 2000
_FILLED_SHARE = 0.85  # of a batch's padded seconds
# Shares of all the steps of a run. With 25,000, each comes to the recipe's own value.
_WARM_UP_SHARE, _LR_BATCHES_SHARE = 0.08, 0.3
# Dropout and layer skipping fall over 20,000 batches of --ref-duration. A run should last five times that.
_REFERENCE_BATCHES = 100_000
_MOST_UNMASKED_STEPS = 1500  # a hard corpus may never reach the error rate that SpecAugment waits for
_AVERAGE_UPDATES_PER_EPOCH = 10
_BATCHES_PER_BUCKET = 10
_FINETUNING_LR_SHARE = 0.1  # as in icefall's finetune.py


@dataclass(frozen=True)
class Workload:
    seconds: float  # of the corpus
    device_type: str
    world_size: int

    @property
    def hours(self) -> float:
        return max(self.seconds, 1.0) / 3600

    @property
    def suits_the_recipe(self) -> bool:
        return self.hours >= _RECIPES_OWN_HOURS

    @property
    def epochs(self) -> int:
        """On a CPU, a Zipformer's epoch costs several times our Conformer's."""
        if self.suits_the_recipe:
            return _RECIPES_OWN_EPOCHS
        epochs = sizing.pick_epochs(self.hours, self.device_type)
        return epochs if self.device_type == "cuda" else max(epochs // 2, 10)

    @property
    def size(self) -> str:
        size = sizing.pick_size(self.hours, self.device_type)
        return "medium" if self.suits_the_recipe or size == "large" else size


def fit_schedule(work: Workload, max_duration: float, defaults: Flags, is_finetuning: bool) -> tuple[Flags, Flags]:
    """Flags for the script, and for `exec`. They go by the automatic epochs, so that a run can be extended."""
    if not all(isinstance(defaults.get(flag), int | float) for flag in ("--lr-batches", "--lr-epochs")):
        return {}, {}  # not Eden. A shorter warm-up would raise the peak of Noam's rate
    per_epoch = math.ceil(work.seconds / (_FILLED_SHARE * max_duration * work.world_size))
    steps = per_epoch * work.epochs
    its, ours = Flags(), Flags()
    if not work.suits_the_recipe:
        at_most = {
            "--lr-batches": math.ceil(_LR_BATCHES_SHARE * steps),
            "--ref-duration": _rounded(work.seconds * work.epochs / _REFERENCE_BATCHES),
            "--average-period": math.ceil(per_epoch / _AVERAGE_UPDATES_PER_EPOCH),
            "--num-buckets": max(per_epoch * work.world_size // _BATCHES_PER_BUCKET, 2),
        }
        its = {flag: value for flag, value in at_most.items() if value < (defaults.get(flag) or 0)}
        its |= {"--drop-last": False} if "--num-buckets" in its else {}
        its["--num-epochs"] = work.epochs
        its["--lr-epochs"] = _rounded(defaults["--lr-epochs"] * max(work.epochs / _RECIPES_OWN_EPOCHS, 1.0))
        if (warm_step := math.ceil(_WARM_UP_SHARE * steps)) < _RECIPES_OWN_WARM_STEP:
            first_masked_step = max(warm_step, sizing.pick_unmasked_steps(steps, is_finetuning))
            ours = {"--warm-step": warm_step, "--spec-aug-start-epoch": first_masked_step // per_epoch + 1}
            if (wait := (min(steps // 2, _MOST_UNMASKED_STEPS) - first_masked_step) // per_epoch) > 0:
                ours["--spec-aug-wait-epochs"] = wait
            ours |= {"--expect-blank": True, "--modified-loss": True}
    if is_finetuning:
        # A low and nearly flat rate, with the model's own schedules at their end from the second batch on.
        its |= {"--lr-batches": steps, "--lr-epochs": work.epochs, "--ref-duration": _rounded(1 / _REFERENCE_BATCHES)}
        for flag in ("--base-lr", "--initial-lr"):
            its |= {flag: _rounded(_FINETUNING_LR_SHARE * defaults[flag])} if defaults.get(flag) else {}
    return {flag: value for flag, value in its.items() if value != defaults.get(flag, value)}, ours


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
