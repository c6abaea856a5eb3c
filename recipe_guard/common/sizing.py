"""What `auto` picks for either trainer, from the hours of the corpus and the device."""

import math

SIZES = ("tiny", "small", "medium", "large")

# On a CPU a small batch costs little more per second of audio, and more steps learn more.
FEWEST_STEPS_PER_EPOCH = {"cuda": 50, "cpu": 100}
FEWEST_UPDATES = 10_000  # that a GPU's large batches must leave to a run
FEWEST_STEPS_BEFORE_MASKING = 500  # SpecAugment hinders a model while it finds its first alignments
_FEWEST_FINETUNING_STEPS_WITH_MASKING = 2000  # a shorter run ends before the model has recovered from the masks
USUAL_GPU_BATCH_SECONDS = 200
_LARGEST_CPU_BATCH_SECONDS = 100.0  # beyond this a CPU gains no speed
_SMALLEST_BATCH_SECONDS = 1.0

# The size for a corpus of fewer than so many hours.
_SIZE_BELOW_HOURS = {
    "cuda": (("tiny", 2), ("small", 30), ("medium", 300), ("large", math.inf)),
    "cpu": (("tiny", 20), ("small", math.inf)),
}


def pick_size(hours: float, device_type: str) -> str:
    return next(name for name, limit in _SIZE_BELOW_HOURS[device_type] if hours < limit)


def pick_epochs(hours: float, device_type: str) -> int:
    """Fewer as the corpus grows, and fewer on a CPU, where each costs so much more."""
    at_one_hour, fewest, most = (100, 30, 100) if device_type == "cuda" else (30, 10, 40)
    return round(min(max(at_one_hour / hours**0.2, fewest), most))


def pick_unmasked_steps(steps: int, is_finetuning: bool) -> int:
    """The fewest before SpecAugment, in a run of so many."""
    is_short = is_finetuning and steps < _FEWEST_FINETUNING_STEPS_WITH_MASKING
    return _FEWEST_FINETUNING_STEPS_WITH_MASKING if is_short else FEWEST_STEPS_BEFORE_MASKING


def largest_batch_seconds(corpus_seconds: float, epochs: int, world_size: int, device_type: str) -> float:
    """The most that `--max-duration auto` tries."""
    seconds = max(corpus_seconds / (FEWEST_STEPS_PER_EPOCH[device_type] * world_size), _SMALLEST_BATCH_SECONDS)
    if device_type != "cuda":
        return min(seconds, _LARGEST_CPU_BATCH_SECONDS)
    return min(seconds, max(corpus_seconds * epochs / (FEWEST_UPDATES * world_size), USUAL_GPU_BATCH_SECONDS))
