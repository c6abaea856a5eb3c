"""The one interface of a trained model. Searches, suspects, segmenting and export ask it, and never for its kind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.common.batch import pad_to
from recipe_guard.common.errors import UsageError
from recipe_guard.common.feasibility import SHORTEST_INPUT_FRAMES, SUBSAMPLING
from recipe_guard.common.features import FRAME_SECONDS
from recipe_guard.decode.chunks import Chunking
from recipe_guard.decode.front_end import FrontEnd
from recipe_guard.decode.options import ModelOptions
from recipe_guard.decode.streaming import StreamingEncoder, encode_in_chunks
from recipe_guard.experiment.checkpoints import Checkpoint
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.models.transducer import TransducerHead
from recipe_guard.runtime.devices import device_of
from recipe_guard.runtime.failures import in_halves, is_out_of_memory

_CHUNK_SECONDS = (8.0, 30.0)  # the longest training utterance, within these bounds


@dataclass
class TrainedModel(ABC):
    module: nn.Module  # in evaluation mode
    tokenizer: Tokenizer
    heads: tuple[str, ...]  # "transducer", "ctc" or both
    checkpoints: list[Path]  # those that the weights come from
    longest_seconds: float  # of a training utterance

    front_end: ClassVar[FrontEnd] = FrontEnd()
    subsampling = SUBSAMPLING  # input frames of 10 ms to each frame of the encoder's output
    shortest_frames = SHORTEST_INPUT_FRAMES  # of an input that leaves any output
    cpu_batch_seconds = 30.0  # a larger batch outgrows the caches, and is slower

    @classmethod
    @abstractmethod
    def is_in(cls, folder: Path) -> bool:
        """Whether the folder holds a model of this kind."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, options: ModelOptions) -> Self:
        """On the CPU."""

    @abstractmethod
    def forward_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """A padded batch (B, T, features) to (B, about T / subsampling, dim), with the new lengths."""

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        raise NotImplementedError  # asked only of a model with that head

    @property
    def transducer(self) -> TransducerHead:
        raise NotImplementedError

    @property
    def sherpa_onnx_type(self) -> str:
        """The `model_type` of its export."""
        raise UsageError("A model of this kind cannot be exported.")

    def portable_checkpoint(self) -> Checkpoint:
        """For its export: its weights, and what fine-tuning needs to rebuild it, as JSON that holds no path."""
        raise NotImplementedError

    def trace_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`forward_encoder`, in a form whose trace holds for every length."""
        return self.forward_encoder(features, lengths)

    def streaming(self, chunk_size: int | None, left_context_frames: int | None) -> StreamingEncoder | None:
        """None unless the model is causal."""
        return None

    @property
    def device(self) -> torch.device:
        return device_of(self.module)

    @property
    def aligning_search(self) -> str:
        """Of the head that judges a transcript. CTC is preferred: it sees no earlier tokens, only the audio."""
        return "ctc-greedy-search" if "ctc" in self.heads else "greedy_search"

    @property
    def chunking(self) -> Chunking:
        seconds = min(max(self.longest_seconds, _CHUNK_SECONDS[0]), _CHUNK_SECONDS[1])
        return Chunking(round(seconds / FRAME_SECONDS), self.subsampling)

    def move_to_device(self, rank: int = 0) -> None:
        if torch.cuda.is_available():
            self.module.to(torch.device("cuda", rank % torch.cuda.device_count()))

    @torch.no_grad()
    def encode(
        self, features: Sequence[Tensor], batch_seconds: float, streaming: StreamingEncoder | None = None
    ) -> list[Tensor]:
        """Each matrix whole, or else by `streaming`, in batches that fit in memory."""
        together = partial(self._encode_together, streaming)
        features = [pad_to(matrix, self.shortest_frames) for matrix in features]
        if self.device.type == "cpu":
            batch_seconds = min(batch_seconds, self.cpu_batch_seconds)
        at_a_time, outputs = max(1, int(batch_seconds / FRAME_SECONDS / max(map(len, features)))), []
        for start in range(0, len(features), at_a_time):
            for _, encoded in in_halves(together, features[start : start + at_a_time], is_out_of_memory):
                if isinstance(encoded, Exception):
                    raise encoded
                outputs += encoded
        return outputs

    def _encode_together(self, streaming: StreamingEncoder | None, features: Sequence[Tensor]) -> list[Tensor]:
        lengths = torch.tensor([len(matrix) for matrix in features], device=self.device)
        padded = pad_sequence(list(features), True, self.front_end.padding).to(self.device)
        encoder = partial(encode_in_chunks, streaming) if streaming else self.forward_encoder
        encoded, lengths = encoder(padded, lengths)
        return [frames[:length] for frames, length in zip(encoded, lengths.tolist(), strict=True)]
