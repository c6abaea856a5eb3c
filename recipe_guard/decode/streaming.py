"""A causal encoder, which goes chunk by chunk. It does so in decoding too, so that a score is that of a stream."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from recipe_guard.common.feasibility import SUBSAMPLING, usual_output_frames
from recipe_guard.common.features import SILENCE
from recipe_guard.models.conformer import is_real

TAIL_FRAMES = 30  # of silence after the audio, in which a causal model can still emit its last word. As in icefall


class StreamingEncoder(Protocol):
    """As sherpa-onnx calls it: on one chunk, with the states that the chunk before left."""

    stride_frames: int  # of input, from one chunk to the next
    input_frames: int  # of a chunk, with those that it looks ahead
    sizes: dict[str, int]  # for export.json
    metadata: dict[str, Any]  # from which sherpa-onnx makes the first states

    def first_states(self, batch_size: int) -> Iterator[tuple[str, Any, int]]:
        """Each one's name, value and batch axis."""

    def encode_chunk(self, features: Tensor, *states: Any) -> tuple[Any, ...]:
        """The encoder's output, and then the next states."""


def output_frames(frames: int) -> int:
    """Of so many input frames and their tail."""
    return usual_output_frames(frames + TAIL_FRAMES)


def last_chunks(streaming: StreamingEncoder, features: Tensor) -> tuple[Tensor, ...]:
    """(..., T, features) as chunks that reach to the end of the tail. Silence fills them."""
    chunks = -(-output_frames(features.size(-2)) * SUBSAMPLING // streaming.stride_frames)
    lacking = (chunks - 1) * streaming.stride_frames + streaming.input_frames - features.size(-2)
    padded = functional.pad(features, (0, 0, 0, lacking), value=SILENCE)
    return padded.unfold(-2, streaming.input_frames, streaming.stride_frames).mT.unbind(-3)


def encode_in_chunks(streaming: StreamingEncoder, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """A padded batch, as `TrainedModel.forward_encoder` takes it."""
    features = features.masked_fill(~is_real(lengths, features.size(1)).unsqueeze(2), SILENCE)
    states, outputs = [state for _, state, _ in streaming.first_states(len(features))], []
    for chunk in last_chunks(streaming, features):
        encoded, *states = streaming.encode_chunk(chunk.contiguous(), *states)
        outputs.append(encoded)
    return torch.cat(outputs, 1), lengths.new_tensor([output_frames(length) for length in lengths.tolist()])
