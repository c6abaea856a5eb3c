"""A Conformer encoder (Gulati et al., 2020) with rotary positions and a single final normalisation.

Nothing in it looks across the batch or at padding, so an utterance's result does not depend on its batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipe_guard.models.depthwise import convolve_without_cudnn
from recipe_guard.runtime.devices import is_float32_on_cpu

_ROTARY_BASE = 10_000.0
_INITIAL_BRANCH_SCALE = 0.3
FEATURE_FLOOR = -16.0  # digital silence is -23, far below any real recording
_FEATURE_SPREAD = 3.0  # about the standard deviation of log mel energies


@dataclass(frozen=True)
class Size:
    dim: int
    layers: int
    attention_heads: int
    feedforward_dim: int
    kernel_size: int  # of the depthwise convolution, in frames of 40 ms
    subsampling_channels: int
    joiner_dim: int
    halved_layers: int = 0  # those before the last, which run at half the frame rate unless the model is causal


PRESETS = {
    "tiny": Size(96, 3, 4, 192, 15, 16, 96),
    "mini": Size(128, 6, 4, 256, 9, 16, 128, halved_layers=4),
    "small": Size(192, 8, 4, 768, 15, 64, 256),
    "medium": Size(256, 14, 4, 1024, 31, 128, 512),
    "large": Size(512, 12, 8, 1792, 31, 128, 512),
}


def is_real(lengths: Tensor, frames: int) -> Tensor:
    """(B, frames): False on padding."""
    return torch.arange(frames, device=lengths.device) < lengths.unsqueeze(1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Of (..., T, head_dim)."""
    first, second = x.chunk(2, -1)
    return x * cos.to(x.dtype) + torch.cat([second, first], -1) * sin.to(x.dtype)


@dataclass
class Context:
    """What a frame sees of the others: here, its whole utterance. A causal Conformer has narrower ones."""

    visible: Tensor  # to attention: (B, 1, queries, keys), or what broadcasts to that
    rotation: tuple[Tensor, Tensor]

    def keys_and_values(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return key, value

    def convolve(self, x: Tensor, depthwise: Callable[[Tensor], Tensor]) -> Tensor:
        """Of (B, T, dim). `depthwise` convolves each row of (B, rows, T, dim), with zeros beyond its ends."""
        return depthwise(x.unsqueeze(1) * self.visible.transpose(2, 3)).squeeze(1)


def _trains_on_a_cpu(module: nn.Module, x: Tensor) -> bool:
    """Only there are the faster forms used. Decoding and the export take the plain ones."""
    return module.training and is_float32_on_cpu(x)


@contextmanager
def _attention_without_cudnn() -> Iterator[None]:
    """cuDNN takes about a second to plan for each new shape, and a run has hundreds. The backward pass follows suit."""
    if not hasattr(torch.backends.cuda, "enable_cudnn_sdp"):  # before torch 2.3
        yield
        return
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class Subsampling(nn.Module):
    """Four frames to one. The convolutions do not pad, so no real output sees a padded input."""

    def __init__(self, feature_dim: int, channels: int, dim: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, channels, (5, 3), stride=2)
        self.second = nn.Conv2d(channels, 2 * channels, 3, stride=2)
        self.out = nn.Linear(2 * channels * ((feature_dim - 3) // 4), dim)
        self.norm = nn.LayerNorm(dim)

    @staticmethod
    def output_lengths(lengths: Tensor) -> Tensor:
        return torch.div(lengths - 5, 4, rounding_mode="floor").clamp(min=0)

    def forward(self, features: Tensor) -> Tensor:
        if _trains_on_a_cpu(self, features):
            return self.norm(self._channels_last(features))
        x = self.second(self.first(features.unsqueeze(1)).relu()).relu()
        return self.norm(self.out(x.transpose(1, 2).flatten(2)))

    def _channels_last(self, features: Tensor) -> Tensor:
        """The same, with the first convolution as a matrix product, whose bias is the weight of a row of ones."""
        patches = features.unfold(1, 5, 2).unfold(2, 3, 2).permute(3, 4, 0, 1, 2)
        rows = features.new_empty(5 * 3 + 1, *patches.shape[2:])
        rows[:-1].view_as(patches)[:], rows[-1] = patches, 1
        weight = torch.cat([self.first.weight.flatten(1).T, cast(Tensor, self.first.bias).unsqueeze(0)])
        x = (rows.flatten(1).T @ weight).relu_().view(*patches.shape[2:], -1)
        x = self.second(x.movedim(3, 1)).relu_().movedim(1, 3)
        weight = self.out.weight.unflatten(1, (x.size(3), -1)).mT.flatten(1)
        return functional.linear(x.flatten(2), weight, self.out.bias)


class FeedForward(nn.Sequential):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__(nn.LayerNorm(dim), nn.Linear(dim, hidden_dim), nn.SiLU(), nn.Linear(hidden_dim, dim))


class SelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, dim // heads
        self.norm = nn.LayerNorm(dim)
        self.project = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        project = self._rotated_as_complex if _trains_on_a_cpu(self, x) else self._rotated
        query, key, value = project(self.norm(x), *context.rotation)
        (key, value), visible = context.keys_and_values(key, value), context.visible
        if hasattr(functional, "scaled_dot_product_attention"):
            with _attention_without_cudnn():
                mixed = functional.scaled_dot_product_attention(query, key, value, visible)
        else:  # torch 1.13
            scores = (query * query.size(-1) ** -0.5) @ key.transpose(2, 3)
            mixed = scores.masked_fill(~visible, float("-inf")).softmax(3) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each (B, heads, T, head_dim)."""
        projected = self.project(x).view(*x.shape[:2], 3, self.heads, self.head_dim).permute(2, 0, 3, 1, 4)
        pair, value = projected.split([2, 1])
        query, key = rotate(pair, cos, sin)
        return query, key, value[0]

    def _rotated_as_complex(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """One product rotates, once the two channels of each plane are neighbours. No score sees their order."""
        half, layer = self.head_dim // 2, self.project
        planes = torch.arange(2 * x.size(2)).view(-1, 2, half).mT.flatten()
        turn, results = torch.complex(cos[:, None, :half], sin[:, None, half:]), []
        for rows in planes.chunk(2):
            projected = functional.linear(x, layer.weight[rows], layer.bias[rows]).unflatten(2, (self.heads, half, 2))
            results.append(torch.view_as_real(torch.view_as_complex(projected) * turn).flatten(3))
        value = functional.linear(x, layer.weight[len(planes) :], layer.bias[len(planes) :])
        return tuple(each.transpose(1, 2) for each in (*results, value.unflatten(2, (self.heads, -1))))


class Convolution(nn.Module):
    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.expand = nn.Linear(dim, 2 * dim)
        # Two-dimensional, because (B, T, dim) is that operation's fast channels-last layout on a CPU.
        self.depthwise = nn.Conv2d(dim, dim, (1, kernel_size), padding=(0, kernel_size // 2), groups=dim)
        self.depthwise_norm = nn.LayerNorm(dim)
        self.out = nn.Linear(dim, dim)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = context.convolve(functional.glu(self.expand(self.norm(x))), self._convolve)
        return self.out(functional.silu(self.depthwise_norm(x)))

    def _convolve(self, x: Tensor) -> Tensor:
        layer = self.depthwise
        if _trains_on_a_cpu(self, x):
            from recipe_guard.models.cpu_depthwise import CpuDepthwise

            return CpuDepthwise.apply(x, layer.weight, layer.bias, layer.padding)
        x = x.permute(0, 3, 1, 2)
        return (convolve_without_cudnn(x, layer) if x.is_cuda else layer(x)).permute(0, 2, 3, 1)


class Block(nn.Module):
    def __init__(self, size: Size, dropout: float) -> None:
        super().__init__()
        self.feed_forward_in = FeedForward(size.dim, size.feedforward_dim)
        self.attention = SelfAttention(size.dim, size.attention_heads)
        self.convolution = Convolution(size.dim, size.kernel_size)
        self.feed_forward_out = FeedForward(size.dim, size.feedforward_dim)
        self.dropout = nn.Dropout(dropout)
        # A block starts close to the identity. Untrained attention averages over time, which blurs the frames.
        with torch.no_grad():
            for layer in (self.feed_forward_in[-1], self.convolution.out, self.feed_forward_out[-1]):
                for parameter in layer.parameters():
                    parameter.mul_(_INITIAL_BRANCH_SCALE)
            for parameter in self.attention.out.parameters():
                parameter.zero_()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self._add(x, self.feed_forward_in(x), 0.5)
        x = self._add(x, self.attention(x, context), 1.0)
        x = self._add(x, self.convolution(x, context), 1.0)
        return self._add(x, self.feed_forward_out(x), 0.5)

    def _add(self, x: Tensor, branch: Tensor, scale: float) -> Tensor:
        """`x + scale * dropout(branch)`. On a CPU, torch draws 64 bits for each element, where 16 will do."""
        if not (_trains_on_a_cpu(self, x) and 0 < (share := self.dropout.p) < 1):
            return x.add(self.dropout(branch), alpha=scale)
        bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        kept = bits[: x.numel()].view(x.shape).float().ge_(round((share - 0.5) * 2**16))
        return torch.addcmul(x, branch, kept.mul_(scale / (1 - share)))


def _through(blocks: Iterable[nn.Module], x: Tensor, context: Context) -> Tensor:
    for block in blocks:
        x = block(x, context)
    return x


class Conformer(nn.Module):
    feature_mean: Tensor

    def __init__(self, size: Size, feature_dim: int, dropout: float) -> None:
        super().__init__()
        self.size = size
        self.subsampling = Subsampling(feature_dim, size.subsampling_channels, size.dim)
        self.blocks = nn.ModuleList(Block(size, dropout) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.dim)
        self.register_buffer("feature_mean", torch.zeros(feature_dim))

    def center_on(self, samples: Sequence[Tensor]) -> None:
        """Set the mean that is taken from all input. As a median over utterances, it ignores a few wild ones."""
        means = torch.stack([features.clamp(min=FEATURE_FLOOR).mean(0) for features in samples])
        self.feature_mean.copy_(means.nanmedian(0).values.nan_to_num(0.0, 0.0, 0.0))

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, feature_dim) to (B, about T / 4, dim), with the new lengths."""
        x, lengths = self.subsample(features), self.subsampling.output_lengths(lengths)
        real = is_real(lengths, x.size(1))
        context, blocks = self._context(real), list(self.blocks)
        first_halved = len(blocks) - 1 - self.size.halved_layers
        x = _through(blocks[:first_halved], x, context)
        if self.size.halved_layers:
            x = x + self._change_at_half_rate(blocks[first_halved:-1], x, real)
        return self.norm(blocks[-1](x, context)), lengths

    def _change_at_half_rate(self, blocks: Iterable[nn.Module], x: Tensor, real: Tensor) -> Tensor:
        """What the blocks add to the mean of each pair of frames. They cost half as much, and hear twice as far."""
        padded = functional.pad(x * real.unsqueeze(2), (0, 0, 0, 1))
        pairs = (padded[:, :-1:2] + padded[:, 1::2]) / 2
        change = _through(blocks, pairs, self._context(real[:, ::2])) - pairs
        return change.repeat(1, 1, 2).view(x.size(0), -1, self.size.dim)[:, : x.size(1)]

    def _context(self, real: Tensor) -> Context:
        return Context(real[:, None, None], self.rotation(torch.arange(real.size(1), device=real.device)))

    def hidden_matrices(self) -> list[nn.Parameter]:
        """The weights that mix channels, after the input's own."""
        layers = [self.subsampling.second, *(each for each in self.modules() if isinstance(each, nn.Linear))]
        return [cast(nn.Parameter, layer.weight) for layer in layers]

    def subsample(self, features: Tensor) -> Tensor:
        return self.subsampling((features.clamp(min=FEATURE_FLOOR) - self.feature_mean) / _FEATURE_SPREAD)

    def encode(self, x: Tensor, context: Context) -> Tensor:
        return self.norm(_through(self.blocks, x, context))

    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines by which `rotate` gives each frame its position."""
        head_dim = self.size.dim // self.size.attention_heads
        speeds = _ROTARY_BASE ** -(torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
        angles = positions.unsqueeze(1) * speeds
        return angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
