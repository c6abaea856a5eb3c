"""The encoder and its heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.models.causal import CausalConformer
from recipe_guard.models.conformer import Conformer, Size, Subsampling
from recipe_guard.models.transducer import Transducer, expect_blank


@dataclass(frozen=True)
class ModelSettings:
    size: Size
    heads: tuple[str, ...]  # "transducer", "ctc" or both
    vocab_size: int
    feature_dim: int = 80
    context_size: int = 2  # tokens that the transducer's decoder sees
    dropout: float = 0.1
    causal: bool = False
    has_decoder_dropout: bool = False  # without it, the decoder learns a small corpus's text by heart

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ModelSettings":
        return replace(cls(**stored), size=Size(**stored["size"]), heads=tuple(stored["heads"]))


class AsrModel(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        size = settings.size
        self.encoder = (CausalConformer if settings.causal else Conformer)(size, settings.feature_dim, settings.dropout)
        if "transducer" in settings.heads:
            dropout = settings.dropout * settings.has_decoder_dropout
            self.transducer = Transducer(size.dim, size.joiner_dim, settings.vocab_size, settings.context_size, dropout)
        if "ctc" in settings.heads:
            self.ctc = expect_blank(nn.Linear(size.dim, settings.vocab_size))

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        return self.ctc(encoded).float().log_softmax(-1)

    def forward(
        self, features: Tensor, lengths: Tensor, tokens: Sequence[Sequence[int]], backend: ModuleType | None
    ) -> dict[str, Tensor]:
        """Each loss, summed over the batch. `lengths` stays on the CPU, where the CTC loss wants it."""
        counts = torch.tensor([len(row) for row in tokens])
        width = max(int(counts.max()), 1)
        padded = torch.tensor([[*row, *[BLANK_ID] * (width - len(row))] for row in tokens])
        # A blocking copy would wait for all that the device has yet to do.
        padded, frames, token_counts = (x.to(features.device, non_blocking=True) for x in (padded, lengths, counts))
        encoded, encoded_lengths = self.encoder(features, frames)
        losses = {}
        if "transducer" in self.settings.heads:
            losses["simple_loss"], losses["pruned_loss"] = self.transducer(
                encoded, encoded_lengths, padded, token_counts, backend
            )
        if "ctc" in self.settings.heads:
            arguments = self.ctc_log_probs(encoded), padded, Subsampling.output_lengths(lengths.long()), counts
            losses["ctc_loss"] = _ctc_loss(*arguments)
        return losses


def _ctc_loss(log_probs: Tensor, tokens: Tensor, frames: Tensor, counts: Tensor) -> Tensor:
    if log_probs.device.type != "cpu":
        return nn.functional.ctc_loss(log_probs.transpose(0, 1), tokens, frames, counts, BLANK_ID, reduction="sum")
    from recipe_guard.losses.ctc import ctc_loss  # which compiles its loops

    return ctc_loss(log_probs, tokens, frames, counts, BLANK_ID)
