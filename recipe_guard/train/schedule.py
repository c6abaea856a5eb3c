"""The learning rate of the recipe's own Conformer."""

import math
from dataclasses import dataclass

from recipe_guard.common.sizing import FEWEST_STEPS_BEFORE_MASKING, pick_unmasked_steps

_BASE_LR = {"tiny": 2e-3, "small": 1.5e-3, "medium": 1.2e-3, "large": 1e-3}
_FINETUNING_LR_SHARE = 0.25


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a decay. It does not depend on the last epoch, so a run can be extended."""

    base_lr: float
    warm_step: int
    lr_epochs: float  # the rate stays near its peak for this long, then falls as 1 / epoch
    unmasked_steps: int = FEWEST_STEPS_BEFORE_MASKING

    @classmethod
    def automatic(cls, size: str, steps_per_epoch: int, epochs: int, is_finetuning: bool) -> "Schedule":
        base_lr = _BASE_LR[size] * (_FINETUNING_LR_SHARE if is_finetuning else 1.0)
        unmasked_steps = pick_unmasked_steps(steps_per_epoch * epochs, is_finetuning)
        return cls(base_lr, min(max(2 * steps_per_epoch, 100), 5000), epochs / 3, unmasked_steps)

    @property
    def first_masked_step(self) -> int:
        return max(self.warm_step, self.unmasked_steps) if self.warm_step else 0

    def warmth(self, step: int) -> float:
        return min(1.0, step / self.warm_step) if self.warm_step else 1.0

    def learning_rate(self, step: int, epochs_done: float) -> float:
        return self.base_lr * self.warmth(step) / math.hypot(1.0, epochs_done / self.lr_epochs)
