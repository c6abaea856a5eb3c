"""What `auto` picks for either trainer, from the hours of the corpus and the device."""

import logging
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipe_guard.common.history import read_history
from recipe_guard.experiment.folder import Experiment

if TYPE_CHECKING:
    from recipe_guard.runtime.ranks import Ranks

log = logging.getLogger(__name__)

SIZES = ("tiny", "mini", "small", "medium", "large")
# The size for a corpus of fewer than so many hours.
_SIZE_BELOW_HOURS = {
    "cuda": (("tiny", 2), ("small", 30), ("medium", 300), ("large", math.inf)),
    "cpu": (("tiny", 2), ("mini", 50), ("small", math.inf)),
}
_ICEFALLS_SIZE = {"mini": "tiny", "large": "medium"}  # with about as many parameters as ours

# On a CPU a small batch costs little more per second of audio, and more steps learn more.
FEWEST_STEPS_PER_EPOCH = {"cuda": 50, "cpu": 100}
FEWEST_UPDATES = 10_000  # that a GPU's large batches must leave to a run
_USUAL_BATCH_SECONDS = {"cuda": 200.0, "cpu": 100.0}  # beyond this a CPU gains no speed
_SMALLEST_BATCH_SECONDS, _LARGEST_BATCH_SECONDS = 1.0, 4000.0

ICEFALLS_EPOCHS = 30
_ICEFALLS_HOURS = 900  # from here on, its recipes keep their own settings
_HOURS_THAT_A_CPU_AFFORDS_ICEFALL = 15  # of audio, counting every epoch. Beyond it, a run gets down to half the epochs
_ICEFALLS_BATCH_SECONDS_ON_A_CPU = 40.0  # more steps in an epoch take a Zipformer to its alignments sooner
_ICEFALLS_WARM_UP_SHARE = 0.08  # of the steps. With 25,000, that is its own 2,000

_BASE_LR = {"tiny": 4e-3, "mini": 6e-3, "small": 3e-3, "medium": 2e-3, "large": 1.5e-3}  # of our Conformer

# SpecAugment hinders a model while it finds its first alignments, and when it finds them is down to chance.
_FEWEST_UNMASKED_STEPS = 500
_ALIGNED_PERCENT = 50.0  # of errors on dev
_MOST_UNMASKED_STEPS = 1500  # a hard corpus may never get there
_FEWEST_FINETUNING_STEPS_WITH_MASKING = 2000  # a shorter run ends before the model has recovered from the masks

_LAYERS_THAT_A_CPU_TRAINS = 6  # of a wav2vec2
_FEWEST_STEPS_FOR_WAV2VEC2_TO_MASK = 1000


@dataclass(frozen=True)
class TrainingPlan:
    """A run of fewer than its epochs follows the start of the same schedule, so that it can be extended."""

    seconds: float  # of the corpus
    device_type: str
    world_size: int = 1
    is_finetuning: bool = False
    is_icefalls: bool = False
    given_size: str | None = None  # by the user, a base model or the run so far

    def __str__(self) -> str:
        return f"{self.hours:.2f} h on {self.world_size} x {self.device_type}"

    @property
    def hours(self) -> float:
        return max(self.seconds, 1.0) / 3600

    @property
    def suits_icefall(self) -> bool:
        return self.is_icefalls and self.hours >= _ICEFALLS_HOURS

    @property
    def size(self) -> str:
        if self.given_size:
            return self.given_size
        size = next(name for name, limit in _SIZE_BELOW_HOURS[self.device_type] if self.hours < limit)
        return "medium" if self.suits_icefall else _ICEFALLS_SIZE.get(size, size) if self.is_icefalls else size

    @property
    def epochs(self) -> int:
        """Fewer as the corpus grows, and fewer on a CPU, where a Zipformer's costs several times our Conformer's."""
        if self.suits_icefall:
            return ICEFALLS_EPOCHS
        at_one_hour, fewest, most = (100, 30, 100) if self.device_type == "cuda" else (30, 10, 40)
        if self.size == "mini" and self.device_type == "cpu":
            at_one_hour, most = 65, 60  # it goes on learning where tiny has stopped
        epochs = round(min(max(at_one_hour / self.hours**0.2, fewest), most))
        if self.is_icefalls and self.device_type == "cpu":
            affordable = 0 if self.is_finetuning else round(_HOURS_THAT_A_CPU_AFFORDS_ICEFALL / self.hours)
            return max(min(epochs, affordable), epochs // 2, fewest)
        return epochs

    @property
    def batch_seconds(self) -> float:
        """The most that `--max-duration auto` tries."""
        of_a_rank, most = self.seconds / self.world_size, _USUAL_BATCH_SECONDS[self.device_type]
        if self.device_type == "cuda":
            most = min(max(of_a_rank * self.epochs / FEWEST_UPDATES, most), _LARGEST_BATCH_SECONDS)
        elif self.is_icefalls:
            most = _ICEFALLS_BATCH_SECONDS_ON_A_CPU
        for_enough_steps = self.seconds / (FEWEST_STEPS_PER_EPOCH[self.device_type] * self.world_size)
        return min(max(for_enough_steps, _SMALLEST_BATCH_SECONDS), most)

    @property
    def learning_rate_share(self) -> float:
        """icefall's finetune.py takes a tenth."""
        return 1.0 if not self.is_finetuning else 0.1 if self.is_icefalls else 0.25

    def schedule(self, steps_per_epoch: int) -> "Schedule":
        """An icefall recipe takes the steps from it, and keeps its own rate and decay."""
        steps = steps_per_epoch * self.epochs
        warm_step = min(max(2 * steps_per_epoch, 100), 5000)
        is_short_finetuning = self.is_finetuning and steps < _FEWEST_FINETUNING_STEPS_WITH_MASKING
        return Schedule(
            base_lr=_BASE_LR[self.size] * self.learning_rate_share,
            warm_step=math.ceil(_ICEFALLS_WARM_UP_SHARE * steps) if self.is_icefalls else warm_step,
            last_epoch=self.epochs,
            unmasked_steps=_FEWEST_FINETUNING_STEPS_WITH_MASKING if is_short_finetuning else _FEWEST_UNMASKED_STEPS,
            # mini finds its alignments at once, and would learn its few speakers by heart while it waited.
            most_unmasked_steps=0 if self.size == "mini" else min(steps // 2, _MOST_UNMASKED_STEPS),
        )


@dataclass(frozen=True)
class Wav2Vec2Plan(TrainingPlan):
    """For a model that knows speech already, and costs a hundred times our Conformer for each second of it."""

    keeps_head: bool = True
    num_epochs: int | None = None  # as asked for. Its rate falls to nothing, so its schedule must go by them

    def frozen_layers(self, layers: int) -> int:
        if self.device_type == "cpu":
            return max(layers - _LAYERS_THAT_A_CPU_TRAINS, 0)
        return layers // 2 if self.hours < 1 and self.keeps_head else 0

    @property
    def epochs(self) -> int:
        if self.num_epochs:
            return self.num_epochs
        if self.device_type == "cpu":
            hours_to_hear = 0.75 if self.keeps_head else 1.0  # a longer corpus is heard once
            return min(max(int(hours_to_hear / self.hours), 1), 20)
        return round(min(max((15 if self.keeps_head else 30) / self.hours**0.3, 3), 50))

    @property
    def batch_seconds(self) -> float:
        """Small enough to leave so many `steps`, since a new head in particular needs many."""
        on_a_cpu = 300 if self.keeps_head else 600
        steps, most = (on_a_cpu, 16.0) if self.device_type == "cpu" else (1500, 200.0)
        return min(max(self.seconds * self.epochs / (steps * self.world_size), _SMALLEST_BATCH_SECONDS), most)

    def schedule(self, steps_per_epoch: int) -> "Schedule":
        steps = steps_per_epoch * self.epochs
        return Schedule(
            base_lr=1e-4 if self.keeps_head else 2e-4,
            warm_step=math.ceil(steps / 10),
            unmasked_steps=0 if steps >= _FEWEST_STEPS_FOR_WAV2VEC2_TO_MASK else _FEWEST_STEPS_FOR_WAV2VEC2_TO_MASK,
            last_epoch=self.epochs,
        )


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a decay."""

    base_lr: float
    warm_step: int
    last_epoch: int  # the rate falls in a straight line, to nothing at this epoch's end
    lr_epochs: float | None = None  # if given, it stays near its peak for this long instead, then falls as 1 / epoch
    unmasked_steps: int = _FEWEST_UNMASKED_STEPS
    most_unmasked_steps: int = 0  # while SpecAugment waits for dev

    @property
    def first_masked_step(self) -> int:
        return max(self.warm_step, self.unmasked_steps) if self.warm_step else 0

    def warmth(self, step: int) -> float:
        """How far the warm-up has come, from 0 to 1."""
        return min(1.0, step / self.warm_step) if self.warm_step else 1.0

    def learning_rate(self, step: int, epochs_done: float) -> float:
        share = 1 / math.hypot(1, epochs_done / self.lr_epochs) if self.lr_epochs else 1 - epochs_done / self.last_epoch
        return self.base_lr * self.warmth(step) * share

    @property
    def decay(self) -> str:
        return f"--lr-epochs {self.lr_epochs:.3g}" if self.lr_epochs else f"falling to 0 by epoch {self.last_epoch}"


def epochs_to_align(experiment: Experiment, epoch: int, ranks: "Ranks") -> int:
    """By dev, at the start of `epoch`: 0 without dev, and `epoch` if it is still to come. Every rank asks."""
    dev = [point for point in read_history(experiment.root).dev if point.epoch < epoch] if ranks.rank == 0 else []
    aligned = (point.epoch for point in dev if any(rate < _ALIGNED_PERCENT for rate in point.percent.values()))
    return max(ranks.gather(min(aligned, default=epoch if dev else 0)))


def masks_wait_for_dev(experiment: Experiment, epoch: int, ranks: "Ranks") -> bool:
    """Every rank asks, at the start of an epoch that could go either way."""
    if is_waiting := epochs_to_align(experiment, epoch, ranks) == epoch:
        log.info(f"Epoch {epoch} puts SpecAugment off: dev has not yet been under {_ALIGNED_PERCENT:.0f}%.")
    return is_waiting
