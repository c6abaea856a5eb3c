"""What searches, alignment and export need of a model, whether it is our Conformer or an icefall recipe's."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.common.batch import pad_to
from recipe_guard.common.feasibility import SHORTEST_INPUT_FRAMES, SUBSAMPLING
from recipe_guard.common.features import FRAME_SECONDS, SILENCE
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.runtime.devices import device_of
from recipe_guard.runtime.failures import is_out_of_memory
from recipe_guard.runtime.halving import in_halves

_CHUNK_SECONDS = (8.0, 30.0)  # the longest training utterance, within these bounds
_WIDEST_MARGIN_FRAMES = 200


class TransducerHead(Protocol):
    """Each method takes any leading dimensions."""

    context_size: int

    def encoder_projection(self, encoded: Tensor, /) -> Tensor: ...

    def decoder(self, contexts: Tensor, /) -> Tensor:
        """The last tokens (..., context_size), with blanks before the first, to (..., dim)."""

    def decoder_projection(self, decoded: Tensor, /) -> Tensor: ...

    def joiner(self, projected_encoder: Tensor, projected_decoder: Tensor, /) -> Tensor:
        """Logits: `output` of the tanh of their sum."""

    def output(self, hidden: Tensor, /) -> Tensor: ...


@dataclass
class TrainedModel(ABC):
    module: nn.Module  # in evaluation mode
    tokenizer: Tokenizer
    heads: tuple[str, ...]  # "transducer", "ctc" or both
    checkpoints: list[Path]  # those that the weights come from
    longest_seconds: float  # of a training utterance

    frame_seconds = SUBSAMPLING * FRAME_SECONDS  # of the encoder's output
    cpu_batch_seconds = 30.0  # a larger batch outgrows the caches, and is slower

    @abstractmethod
    def forward_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """A padded batch (B, T, 80) to (B, about T / 4, dim), with the new lengths."""

    @abstractmethod
    def ctc_log_probs(self, encoded: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def transducer(self) -> TransducerHead: ...

    @property
    def device(self) -> torch.device:
        return device_of(self.module)

    @property
    def chunk_frames(self) -> int:
        """The most input frames that the encoder sees at once."""
        return round(min(max(self.longest_seconds, _CHUNK_SECONDS[0]), _CHUNK_SECONDS[1]) / FRAME_SECONDS)

    def move_to_device(self, rank: int = 0) -> None:
        if torch.cuda.is_available():
            self.module.to(torch.device("cuda", rank % torch.cuda.device_count()))

    @torch.no_grad()
    def encode(self, features: Sequence[Tensor], batch_seconds: float) -> list[Tensor]:
        """Attention is quadratic, so long utterances go through in chunks whose middles are joined."""
        plans = [plan_chunks(len(matrix), self.chunk_frames) for matrix in features]
        chunks = [
            pad_to(x[chunk], SHORTEST_INPUT_FRAMES)
            for x, plan in zip(features, plans, strict=True)
            for chunk, _ in plan
        ]
        if self.device.type == "cpu":
            batch_seconds = min(batch_seconds, self.cpu_batch_seconds)
        at_a_time = max(1, int(batch_seconds / FRAME_SECONDS / max(map(len, chunks))))
        outputs = deque[Tensor]()
        for start in range(0, len(chunks), at_a_time):
            for _, encoded in in_halves(self._encode_together, chunks[start : start + at_a_time], is_out_of_memory):
                if isinstance(encoded, Exception):
                    raise encoded
                outputs.extend(encoded)
        return [torch.cat([outputs.popleft()[kept] for _, kept in plan]) for plan in plans]

    def _encode_together(self, chunks: Sequence[Tensor]) -> list[Tensor]:
        lengths = torch.tensor([len(chunk) for chunk in chunks], device=self.device)
        encoded, lengths = self.forward_encoder(pad_sequence(list(chunks), True, SILENCE).to(self.device), lengths)
        return [frames[:length] for frames, length in zip(encoded, lengths.tolist(), strict=True)]


def plan_chunks(frames: int, chunk_frames: int) -> list[tuple[slice, slice]]:
    """Each chunk's input frames, and which of its output frames to keep. Neighbours overlap by a third, up to 4 s."""
    margin = min(chunk_frames // 6, _WIDEST_MARGIN_FRAMES) // SUBSAMPLING
    stride = chunk_frames // SUBSAMPLING - 2 * margin
    plan, start = [], 0
    while True:
        is_last = start + chunk_frames >= frames
        kept = slice(margin if start else 0, None if is_last else margin + stride)
        plan.append((slice(start, start + chunk_frames), kept))
        if is_last:
            return plan
        start += stride * SUBSAMPLING
