"""The Conformer that streams. A frame sees its own chunk, and a limited stretch before it.

It has the same weights as one that does not, so either can be fine-tuned from the other.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recipe_guard.common.errors import UsageError
from recipe_guard.common.feasibility import SUBSAMPLING
from recipe_guard.models.conformer import FEATURE_FLOOR, Conformer, Context, is_real, rotate

# In frames of 40 ms. Each training batch draws one of each. Short chunks teach the model to wait for a word's end.
_CHUNKS, _LEFT_CONTEXTS = (4, 8, 16), (16, 32, 64)
_FRAMES_BEYOND_A_CHUNK = 5  # of input, which subsampling uses up
_ICEFALL_FRAMES = 2  # to each of ours: --chunk-size and --left-context-frames count 20 ms


class CausalConformer(Conformer):
    chunk, left_context = _CHUNKS[-1], _LEFT_CONTEXTS[1]  # for decoding

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """All chunks at once. Silence fills an utterance's last chunk, as it does at the end of a stream."""
        chunk, left = map(_draw, (_CHUNKS, _LEFT_CONTEXTS)) if self.training else (self.chunk, self.left_context)
        frames = (features.size(1) - _FRAMES_BEYOND_A_CHUNK) // SUBSAMPLING
        features = functional.pad(features, (0, 0, 0, -frames % chunk * SUBSAMPLING))
        x = self.subsample(features.masked_fill(~is_real(lengths, features.size(1)).unsqueeze(2), FEATURE_FLOOR))
        positions = torch.arange(x.size(1), device=x.device)
        starts = (positions - positions % chunk).unsqueeze(1)
        visible = (starts - left <= positions) & (positions < starts + chunk)
        context = _AllChunks(visible[None, None], self.rotation(positions), chunk, self.size.kernel_size // 2)
        return self.encode(x, context)[:, :frames], self.subsampling.output_lengths(lengths)


def _draw(choices: tuple[int, ...]) -> int:
    return choices[int(torch.randint(len(choices), ()))]


@dataclass
class _AllChunks(Context):
    """The convolution stops at the end of each chunk (Li et al., 2023)."""

    chunk: int
    reach: int  # of the convolution, to either side

    def convolve(self, x: Tensor, depthwise: Callable[[Tensor], Tensor]) -> Tensor:
        rows = functional.pad(x, (0, 0, self.reach, 0)).unfold(1, self.reach + self.chunk, self.chunk).mT
        return depthwise(rows)[:, :, self.reach :].flatten(1, 2)


@dataclass
class _OneChunk(Context):
    """Each block in turn takes what it remembers of earlier chunks, and leaves what the next chunk needs."""

    remembered: Iterator[Tensor]  # for each block: keys, values and the convolution's input, with time at -2
    one_chunk_back: tuple[Tensor, Tensor]  # a rotation. Positions count from the chunk's start, and so stay small
    chunk: int
    for_next_chunk: list[Tensor] = field(default_factory=list)

    def keys_and_values(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        key = self._after(rotate(next(self.remembered), *self.one_chunk_back), key)
        return key, self._after(next(self.remembered), value)

    def convolve(self, x: Tensor, depthwise: Callable[[Tensor], Tensor]) -> Tensor:
        return depthwise(self._after(next(self.remembered), x.unsqueeze(1)))[:, 0, -self.chunk :]

    def _after(self, earlier: Tensor, new: Tensor) -> Tensor:
        joined = torch.cat([earlier, new], 2)
        self.for_next_chunk.append(joined[:, :, self.chunk :])
        return joined


class StreamingConformer:
    """Its states have the shapes of a Zipformer's, the one layout that sherpa-onnx batches for both heads.

    All that it remembers is one row, which passes for the cached keys of a single layer. The other caches are unused.
    """

    def __init__(self, encoder: CausalConformer, chunk_size: int | None, left_context_frames: int | None) -> None:
        """Sets the encoder itself to these chunks, so that it decodes as the export will."""
        self._encoder, size = encoder, encoder.size
        encoder.chunk = self._chunk = _in_our_frames("--chunk-size", chunk_size) or encoder.chunk
        encoder.left_context = _in_our_frames("--left-context-frames", left_context_frames) or encoder.left_context
        chunk, left = encoder.chunk, encoder.left_context
        self.sizes = {"chunk_size": _ICEFALL_FRAMES * chunk, "left_context_frames": _ICEFALL_FRAMES * left}
        self.stride_frames = SUBSAMPLING * chunk
        self.input_frames = self.stride_frames + _FRAMES_BEYOND_A_CHUNK

        of_attention = torch.Size([size.attention_heads, left, size.dim // size.attention_heads])
        self._shapes = [of_attention, of_attention, torch.Size([1, size.kernel_size // 2, size.dim])] * size.layers
        self._widths = [shape.numel() for shape in self._shapes]
        self._positions = positions = torch.arange(-left, chunk, device=encoder.feature_mean.device)
        self._rotations = encoder.rotation(positions[left:]), encoder.rotation(-chunk * positions.new_ones(1))

        self.metadata: dict[str, Any] = {"T": self.input_frames, "decode_chunk_len": self.stride_frames}
        self.metadata |= dict.fromkeys(("num_encoder_layers", "left_context_len", "num_heads", "value_head_dims"), 1)
        self.metadata |= {"query_head_dims": sum(self._widths), "encoder_dims": 2, "cnn_module_kernels": 2}

    def first_states(self, batch_size: int) -> Iterator[tuple[str, Tensor, int]]:
        zeros = self._encoder.feature_mean.new_zeros
        yield "remembered", zeros(1, batch_size, sum(self._widths)), 1
        unused = [((1, batch_size, 1, 1), 1), *[((1, batch_size, 1), 1)] * 2, *[((batch_size, 2, 1), 0)] * 2]
        for number, (shape, axis) in enumerate([*unused, ((batch_size, 128, 3, 19), 0)]):
            yield f"unused_{number}", zeros(shape), axis
        yield "processed_lens", zeros(batch_size, dtype=torch.int64), 0

    def encode_chunk(self, features: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        row, *unused, frames_done = states
        parts = zip(row[0].split(self._widths, 1), self._shapes, strict=True)
        remembered = (part.reshape(-1, *shape) for part, shape in parts)
        visible = frames_done.view(-1, 1, 1, 1) + self._positions >= 0
        context = _OneChunk(visible, self._rotations[0], remembered, self._rotations[1], self._chunk)
        encoded = self._encoder.encode(self._encoder.subsample(features), context)
        row = torch.cat([part.flatten(1) for part in context.for_next_chunk], 1).unsqueeze(0)
        return encoded, row, *unused, frames_done + self._chunk


def _in_our_frames(flag: str, frames: int | None) -> int | None:
    if frames and frames % _ICEFALL_FRAMES:
        raise UsageError(f"{flag} is {frames}, and this model needs a multiple of {_ICEFALL_FRAMES}.")
    return frames and frames // _ICEFALL_FRAMES
