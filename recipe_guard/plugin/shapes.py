"""The flags that shape a Zipformer: for each --size, and for weights that were published without their flags."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipe_guard.common.errors import UsageError
from recipe_guard.plugin.script.flags import Flags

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

_IN_A_STACK = re.compile(r"encoder\.encoders\.(\d+)\.(?:(?:encoder\.)?layers\.(\d+)\.)?(.+)")
_POS_HEAD_DIM = 4  # the weights show only its product with the heads


@dataclass
class _Stack:
    layers: int = 0
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of its own weights, and of any layer's

    @property
    def downsampling(self) -> int:
        return (self.shapes.get("downsample.bias") or self.shapes.get("upsample.bias") or (1,))[0]


def shape_of(weights: Mapping[str, Any], script: Path, defaults: Flags) -> Flags:
    """For the training script that has those `defaults`. Empty if the weights are no Zipformer's."""
    by_number = defaultdict[int, _Stack](_Stack)
    for name, weight in weights.items():
        if match := _IN_A_STACK.fullmatch(name):
            stack = by_number[int(match[1])]
            stack.layers, stack.shapes[match[3]] = max(stack.layers, int(match[2] or 0) + 1), tuple(weight.shape)
    stacks = [by_number[number] for number in sorted(by_number)]
    if stacks and "self_attn_weights.linear_pos.weight" in stacks[0].shapes:
        _require_flag("--encoder-dim", defaults, script, "zipformer")
        flags = _zipformer(stacks, defaults)
        flags["--use-ctc"] = "ctc_output.1.weight" in weights
        flags["--use-transducer"] = "simple_am_proj.weight" in weights
    elif stacks and "self_attn.in_proj2.weight" in stacks[0].shapes:
        _require_flag("--encoder-dims", defaults, script, "pruned_transducer_stateless7, or its streaming kin")
        flags = _first_zipformer(stacks, defaults)
    else:
        return {}
    if "joiner.decoder_proj.weight" in weights:
        flags["--joiner-dim"], flags["--decoder-dim"] = weights["joiner.decoder_proj.weight"].shape
        flags["--context-size"] = weights["decoder.conv.weight"].shape[2] if "decoder.conv.weight" in weights else 1
    return flags


def _require_flag(flag: str, defaults: Flags, script: Path, recipe: str) -> None:
    if flag not in defaults:
        raise UsageError(f"{script} does not build the base model. Its --icefall-recipe is one like {recipe}.")


def _zipformer(stacks: Sequence[_Stack], defaults: Flags) -> Flags:
    def flags_of(stack: _Stack) -> dict[str, int]:
        shapes, depthwise = stack.shapes, "conv_module1.depthwise_conv"
        feedforward_dim, dim = shapes["feed_forward2.in_proj.weight"]
        heads = shapes["self_attn_weights.linear_pos.weight"][0] // _POS_HEAD_DIM
        convolution = shapes.get(f"{depthwise}.weight") or shapes[f"{depthwise}.chunkwise_conv.weight"]
        return {
            "--num-encoder-layers": stack.layers,
            "--downsampling-factor": stack.downsampling,
            "--feedforward-dim": feedforward_dim,
            "--encoder-dim": dim,
            "--num-heads": heads,
            "--query-head-dim": (shapes["self_attn_weights.in_proj.weight"][0] // heads - _POS_HEAD_DIM) // 2,
            "--value-head-dim": shapes["self_attn1.in_proj.weight"][0] // heads,
            "--cnn-module-kernel": convolution[2],
        }

    flags = _joined(list(map(flags_of, stacks)))
    # This one shapes no weight, but may not exceed the stack's width.
    usual = [*filter(None, SIZES.values()), defaults]
    alike = next((size for size in usual if size["--encoder-dim"] == flags["--encoder-dim"]), None)
    flags["--encoder-unmasked-dim"] = alike["--encoder-unmasked-dim"] if alike else flags["--encoder-dim"]
    flags["--pos-dim"] = stacks[0].shapes["self_attn_weights.linear_pos.weight"][1]
    flags["--causal"] = any("chunkwise_conv" in name for name in stacks[0].shapes)
    return flags


def _first_zipformer(stacks: Sequence[_Stack], defaults: Flags) -> Flags:
    """That of the recipes pruned_transducer_stateless7*, whose flags have other names."""

    def flags_of(stack: _Stack) -> dict[str, int]:
        feedforward_dim, dim = stack.shapes["feed_forward1.in_proj.weight"]
        return {
            "--num-encoder-layers": stack.layers,
            "--zipformer-downsampling-factors": stack.downsampling,
            "--feedforward-dims": feedforward_dim,
            "--encoder-dims": dim,
            "--nhead": stack.shapes["self_attn.linear_pos.weight"][0] // _POS_HEAD_DIM,
            "--attention-dims": 2 * stack.shapes["self_attn.in_proj2.weight"][0],
            "--cnn-module-kernels": stack.shapes["conv_module1.depthwise_conv.weight"][2],
        }

    flags = _joined(list(map(flags_of, stacks)))
    if flags["--encoder-dims"] != defaults["--encoder-dims"]:
        flags["--encoder-unmasked-dims"] = flags["--encoder-dims"]
    return flags


def _joined(stacks: Sequence[Mapping[str, int]]) -> Flags:
    return {flag: ",".join(str(stack[flag]) for stack in stacks) for flag in stacks[0]}
