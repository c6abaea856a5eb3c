"""The training plan, spelled as an icefall recipe's flags. Its own settings are made for some 1,000 hours."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from recipe_guard.common.errors import UsageError
from recipe_guard.common.feasibility import LONG_SECONDS
from recipe_guard.common.files import write_json
from recipe_guard.experiment import checkpoints
from recipe_guard.experiment.finetuning import OTHER_TOKENIZER_REMEDY, Finetuning
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.plan import ICEFALLS_EPOCHS, TrainingPlan
from recipe_guard.plugin.script.flags import Flags, flags_of, model_flags, value_in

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

# small and large are those of icefall's LibriSpeech results, and medium is the recipe's default.
SIZES: dict[str, Flags] = {
    "tiny": {
        "--num-encoder-layers": "1,1,1",
        "--downsampling-factor": "1,2,4",
        "--feedforward-dim": "192,256,256",
        "--encoder-dim": "96,128,128",
        "--encoder-unmasked-dim": "96,96,96",
        "--num-heads": "4,4,4",
        "--cnn-module-kernel": "15,15,15",
        "--decoder-dim": 128,
        "--joiner-dim": 128,
    },
    "small": {
        "--num-encoder-layers": "2,2,2,2,2,2",
        "--feedforward-dim": "512,768,768,768,768,768",
        "--encoder-dim": "192,256,256,256,256,256",
        "--encoder-unmasked-dim": "192,192,192,192,192,192",
    },
    "medium": {},
    "large": {
        "--num-encoder-layers": "2,2,4,5,4,2",
        "--feedforward-dim": "512,768,1536,2048,1536,768",
        "--encoder-dim": "192,256,512,768,512,256",
        "--encoder-unmasked-dim": "192,192,256,320,256,192",
    },
}
SIZES["mini"] = SIZES["tiny"] | {"--num-encoder-layers": "1,2,2"}
SHAPING = frozenset(SIZES["tiny"])

_LAYER = re.compile(r"encoder\.encoders\.(\d+)\.(?:encoder\.)?layers\.(\d+)\.(.+)")
_POS_HEAD_DIM = 4  # the weights show only its product with the heads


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
        if not finetuning.new_tokenizer:
            Experiment(path.parent).require_tokenizer(bpe_model, OTHER_TOKENIZER_REMEDY)
        shape = model_flags(script, checkpoint) or _shape_of(checkpoint["model"], defaults)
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


def _shape_of(weights: Mapping[str, Any], defaults: Flags) -> Flags:
    """A published checkpoint holds none of its flags. Empty if the weights are no Zipformer's."""
    layers: dict[int, dict[int, dict[str, tuple[int, ...]]]] = {}
    for name, weight in weights.items():
        if match := _LAYER.fullmatch(name):
            layers.setdefault(int(match[1]), {}).setdefault(int(match[2]), {})[match[3]] = tuple(weight.shape)
    if "self_attn_weights.linear_pos.weight" not in (first := layers.get(0, {}).get(0, {})):
        return {}
    stacks = [
        _stack(layers[number], weights.get(f"encoder.encoders.{number}.downsample.bias")) for number in sorted(layers)
    ]
    flags: Flags = {flag: ",".join(str(stack[flag]) for stack in stacks) for flag in stacks[0]}
    # This one shapes no weight, but may not exceed the stack's width.
    usual = [*filter(None, SIZES.values()), defaults]
    alike = next((size for size in usual if size["--encoder-dim"] == flags["--encoder-dim"]), None)
    flags["--encoder-unmasked-dim"] = alike["--encoder-unmasked-dim"] if alike else flags["--encoder-dim"]
    flags["--pos-dim"] = first["self_attn_weights.linear_pos.weight"][1]
    flags["--causal"] = any("chunkwise_conv" in name for name in first)
    flags["--use-ctc"], flags["--use-transducer"] = "ctc_output.1.weight" in weights, "simple_am_proj.weight" in weights
    if flags["--use-transducer"]:
        flags["--joiner-dim"], flags["--decoder-dim"] = weights["joiner.decoder_proj.weight"].shape
        flags["--context-size"] = weights["decoder.conv.weight"].shape[2] if "decoder.conv.weight" in weights else 1
    return flags


def _stack(layers: Mapping[int, Mapping[str, tuple[int, ...]]], downsampling: Any) -> dict[str, int]:
    shapes = layers[0]
    feedforward_dim, dim = shapes["feed_forward2.in_proj.weight"]
    heads = shapes["self_attn_weights.linear_pos.weight"][0] // _POS_HEAD_DIM
    depthwise = "conv_module1.depthwise_conv"
    return {
        "--num-encoder-layers": len(layers),
        "--downsampling-factor": 1 if downsampling is None else len(downsampling),
        "--feedforward-dim": feedforward_dim,
        "--encoder-dim": dim,
        "--num-heads": heads,
        "--query-head-dim": (shapes["self_attn_weights.in_proj.weight"][0] // heads - _POS_HEAD_DIM) // 2,
        "--value-head-dim": shapes["self_attn1.in_proj.weight"][0] // heads,
        "--cnn-module-kernel": (shapes.get(f"{depthwise}.weight") or shapes[f"{depthwise}.chunkwise_conv.weight"])[2],
    }
