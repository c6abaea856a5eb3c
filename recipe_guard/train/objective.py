"""The loss that the recipe trains on."""

import torch
from torch import Tensor, nn

from recipe_guard.common.batch import Batch
from recipe_guard.losses.backend import transducer_loss_backend
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.runtime.devices import device_of

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_SIMPLE_LOSS_SCALE = 0.5
_CTC_LOSS_SCALE = 0.5  # beside a transducer


class Objective:
    def __init__(
        self, model: nn.Module, heads: tuple[str, ...], tokenizer: Tokenizer, backend: str, precision: str
    ) -> None:
        self._model, self._tokenizer, self._device = model, tokenizer, device_of(model)
        self._backend = transducer_loss_backend(backend, self._device.type) if "transducer" in heads else None
        self._half_type = _HALF_TYPES.get(precision)
        self.warmth = 1.0  # rises from 0 to 1 over the warm-up
        # One divisor for all batches, so that a batch run in pieces gives the same gradient.
        self.usual_frames = 1.0

    def __call__(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        supervisions = batch["supervisions"]
        features, tokens = (
            batch["inputs"].to(self._device, non_blocking=True),
            self._tokenizer.encode(supervisions["text"]),
        )
        with torch.autocast(self._device.type, self._half_type, enabled=self._half_type is not None):
            losses = self._model(features, supervisions["num_frames"], tokens, self._backend)
        # Until the simple joiner has found the alignments, the band that it picks is a poor guide.
        weights = {
            "simple_loss": 1.0 - (1.0 - _SIMPLE_LOSS_SCALE) * self.warmth,
            "pruned_loss": 0.1 + 0.9 * self.warmth,
            "ctc_loss": _CTC_LOSS_SCALE if self._backend else 1.0,
        }
        total = torch.stack([weights[name] * loss for name, loss in losses.items()]).sum()
        return total / self.usual_frames, {"loss": total, **losses}
