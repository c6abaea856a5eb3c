"""The training plan, spelled as an icefall recipe's flags. Its own settings are made for some 1,000 hours."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from recipe_guard.common.errors import UsageError
from recipe_guard.common.feasibility import LONG_SECONDS
from recipe_guard.common.files import write_json
from recipe_guard.experiment import checkpoints
from recipe_guard.experiment.finetuning import OTHER_TOKENIZER_REMEDY, Finetuning
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.plan import ICEFALLS_EPOCHS, TrainingPlan
from recipe_guard.plugin.script.flags import Flags, flags_of, model_flags, value_in
from recipe_guard.plugin.shapes import SHAPING, SIZES, shape_of

log = logging.getLogger(__name__)

_FILE = "plan.json"
_SMALLEST_BATCH_SECONDS = 10
_RECIPES_OWN_WARM_STEP = 2000
_FILLED_SHARE = 0.85  # of a batch's padded seconds
_LR_BATCHES_SHARE = 0.3  # of all the steps. With 25,000, that is the recipe's own value
# Dropout and layer skipping fall over 20,000 batches of --ref-duration. A run should last five times that.
_REFERENCE_BATCHES = 100_000
_AVERAGE_UPDATES_PER_EPOCH = 10
_BATCHES_PER_BUCKET = 10


@dataclass
class PlannedFlags:
    """They are kept, so that a resumed run carries on as it began."""

    size: str | None = None
    script_flags: Flags = field(default_factory=dict)
    exec_flags: Flags = field(default_factory=dict)
    augment: bool | None = False  # None is auto. A run that began under `exec`, or an earlier release, has none

    @classmethod
    def of_size(cls, size: str | None, plan: TrainingPlan, defaults: Flags, flags: Sequence[str]) -> "PlannedFlags":
        """A user who shapes the model by the recipe's own flags gets its defaults for the rest."""
        is_zipformer, given = defaults.keys() >= SHAPING, {flag: value_in(flags, flag) for flag in SHAPING}
        if not is_zipformer or (
            any(given.values()) and not (size and _has_as_many_stacks(given, defaults | SIZES[size]))
        ):
            if size:
                log.warning(f"--size {size} does not apply: the model is shaped by the recipe's own flags, after --.")
            return cls()
        return cls(size or plan.size, dict(SIZES[size or plan.size]))

    @classmethod
    def of_base(cls, finetuning: Finetuning, size: str | None, script: Path, bpe_model: Path) -> "PlannedFlags":
        """Those that build the model to fine-tune. `bpe_model` is the data's."""
        path, defaults = finetuning.checkpoint, flags_of(script)
        checkpoints.require_kind(checkpoint := checkpoints.peek(path), path, ours=False)
        own = finetuning.bpe_model
        if not finetuning.new_tokenizer and own.exists() and own.read_bytes() != bpe_model.read_bytes():
            raise UsageError(f"{path} was trained with another tokenizer than {bpe_model}. {OTHER_TOKENIZER_REMEDY}")
        shape = model_flags(script, checkpoint) or shape_of(checkpoint["model"], script, defaults)
        if size and any(shape.get(flag) != (defaults | SIZES[size]).get(flag) for flag in SHAPING & defaults.keys()):
            raise UsageError(f"{path} is not of --size {size}. Leave that flag out.")
        return cls(size, {flag: value for flag, value in shape.items() if value != defaults.get(flag)})

    @classmethod
    def resumed(cls, experiment: Experiment, size: str | None) -> "PlannedFlags":
        """A run that began under `exec` has the recipe's own settings."""
        stored = cls(**experiment.read(_FILE))
        if size and stored.size not in (None, size):
            raise UsageError(
                f"{experiment.root} was not begun with --size {size}. Use a new --exp-dir, or leave that out."
            )
        return stored

    def save(self, experiment: Experiment) -> None:
        write_json(experiment.root / _FILE, asdict(self))

    def add_schedule(self, plan: TrainingPlan, max_duration: float, defaults: Flags) -> None:
        if not all(isinstance(defaults.get(flag), int | float) for flag in ("--lr-batches", "--lr-epochs")):
            return  # not Eden. A shorter warm-up would raise the peak of Noam's rate
        per_epoch = math.ceil(plan.seconds / (_FILLED_SHARE * max_duration * plan.world_size))
        steps, flags = per_epoch * plan.epochs, Flags()
        if not plan.suits_icefall:
            at_most = {
                "--lr-batches": math.ceil(_LR_BATCHES_SHARE * steps),
                "--ref-duration": _rounded(plan.seconds * plan.epochs / _REFERENCE_BATCHES),
                "--average-period": math.ceil(per_epoch / _AVERAGE_UPDATES_PER_EPOCH),
                "--num-buckets": max(per_epoch * plan.world_size // _BATCHES_PER_BUCKET, 2),
            }
            flags = {flag: value for flag, value in at_most.items() if value < (defaults.get(flag) or 0)}
            flags |= {"--drop-last": False} if "--num-buckets" in flags else {}
            flags["--num-epochs"] = plan.epochs
            flags["--lr-epochs"] = _rounded(defaults["--lr-epochs"] * max(plan.epochs / ICEFALLS_EPOCHS, 1.0))
            self._add_warm_up(plan, per_epoch)
            if self.exec_flags and self.size and not plan.is_finetuning:
                flags["--use-ctc"] = True  # alone, a transducer spends much of a short run finding its alignments
        if plan.is_finetuning:
            # A low and nearly flat rate, with the model's own schedules at their end from the second batch on.
            flags |= {"--lr-batches": steps, "--lr-epochs": plan.epochs, "--ref-duration": 1 / _REFERENCE_BATCHES}
            for flag in filter(defaults.get, ("--base-lr", "--initial-lr")):
                flags[flag] = _rounded(plan.learning_rate_share * defaults[flag])
        self.script_flags |= {flag: value for flag, value in flags.items() if value != defaults.get(flag, value)}

    def _add_warm_up(self, plan: TrainingPlan, per_epoch: int) -> None:
        if (schedule := plan.schedule(per_epoch)).warm_step < _RECIPES_OWN_WARM_STEP:
            flags = self.exec_flags = {"--warm-step": schedule.warm_step}
            flags["--spec-aug-start-epoch"] = schedule.first_masked_step // per_epoch + 1
            if (wait := (schedule.most_unmasked_steps - schedule.first_masked_step) // per_epoch) > 0:
                flags["--spec-aug-wait-epochs"] = wait
            flags |= {"--expect-blank": True, "--modified-loss": True}

    def announce(self, plan: TrainingPlan, given: Sequence[str]) -> None:
        planned = self.exec_flags | self.script_flags
        chosen = {flag: each for flag, each in planned.items() if not value_in(given, flag)}
        if self.size:
            chosen = {"--size": self.size} | {flag: each for flag, each in chosen.items() if flag not in SHAPING}
        settings = " ".join(f"{flag} {each}" for flag, each in chosen.items()) or "the recipe's own settings"
        log.info(f"For {plan}: {settings}.")


def max_duration(plan: TrainingPlan, cut_seconds: Sequence[float]) -> int:
    """icefall's is a whole number, and its sampler wants every usual cut to fit."""
    longest = max((each for each in cut_seconds if each <= LONG_SECONDS), default=0)
    return math.ceil(max(plan.batch_seconds, _SMALLEST_BATCH_SECONDS, longest))


def _has_as_many_stacks(given: Mapping[str, str | None], others: Flags) -> bool:
    return all(value.count(",") in (0, str(others[flag]).count(",")) for flag, value in given.items() if value)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
