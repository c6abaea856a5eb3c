"""The shape of a model. Imports no torch, so that the command line can list the presets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    dim: int
    layers: int
    attention_heads: int
    feedforward_dim: int
    kernel_size: int  # of the depthwise convolution, in frames of 40 ms
    subsampling_channels: int
    joiner_dim: int


PRESETS = {
    "tiny": Size(96, 3, 4, 192, 15, 16, 96),
    "small": Size(192, 8, 4, 768, 15, 64, 256),
    "medium": Size(256, 14, 4, 1024, 31, 128, 512),
    "large": Size(512, 12, 8, 1792, 31, 128, 512),
}


@dataclass(frozen=True)
class ModelSettings:
    size: Size
    heads: tuple[str, ...]  # "transducer", "ctc" or both
    vocab_size: int
    feature_dim: int = 80
    context_size: int = 2  # tokens that the transducer's decoder sees
    dropout: float = 0.1
