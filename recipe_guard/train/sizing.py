"""What `auto` picks, from the hours of the corpus and the device."""

import math
from dataclasses import dataclass

# On a CPU a small batch costs little more per second of audio, and more steps learn more.
FEWEST_STEPS_PER_EPOCH = {"cuda": 50, "cpu": 100}
_FEWEST_STEPS_BEFORE_MASKING = 500
_LARGEST_CPU_BATCH_SECONDS = 100.0  # beyond this a CPU gains no speed
_SMALLEST_BATCH_SECONDS = 1.0

# The preset for a corpus of fewer than so many hours.
_PRESET_BELOW_HOURS = {
    "cuda": (("tiny", 2), ("small", 30), ("medium", 300), ("large", math.inf)),
    "cpu": (("tiny", 20), ("small", math.inf)),
}
_BASE_LR = {"tiny": 2e-3, "small": 1.5e-3, "medium": 1.2e-3, "large": 1e-3}


def pick_size(hours: float, device_type: str) -> str:
    return next(name for name, limit in _PRESET_BELOW_HOURS[device_type] if hours < limit)


def pick_epochs(hours: float, device_type: str) -> int:
    """Fewer as the corpus grows, and fewer on a CPU, where each costs so much more."""
    at_one_hour, fewest, most = (100, 30, 100) if device_type == "cuda" else (30, 10, 40)
    return round(min(max(at_one_hour / hours**0.2, fewest), most))


def pick_base_lr(size: str) -> float:
    return _BASE_LR[size]


def largest_batch_seconds(corpus_seconds: float, world_size: int, device_type: str) -> float:
    """The most that `--max-duration auto` tries."""
    seconds = max(corpus_seconds / (FEWEST_STEPS_PER_EPOCH[device_type] * world_size), _SMALLEST_BATCH_SECONDS)
    return seconds if device_type == "cuda" else min(seconds, _LARGEST_CPU_BATCH_SECONDS)


def pick_warm_step(steps_per_epoch: int) -> int:
    return min(max(2 * steps_per_epoch, 100), 5000)


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a decay. It does not depend on the last epoch, so a run can be extended."""

    base_lr: float
    warm_step: int
    lr_epochs: float  # the rate stays near its peak for this long, then falls as 1 / epoch

    @property
    def first_masked_step(self) -> int:
        """SpecAugment would hinder the model while it finds its first alignments."""
        return max(self.warm_step, _FEWEST_STEPS_BEFORE_MASKING) if self.warm_step else 0

    def warmth(self, step: int) -> float:
        return min(1.0, step / self.warm_step) if self.warm_step else 1.0

    def learning_rate(self, step: int, epochs_done: float) -> float:
        return self.base_lr * self.warmth(step) / math.hypot(1.0, epochs_done / self.lr_epochs)
