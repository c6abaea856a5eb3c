"""How badly a model fits each transcript of a batch."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.models.asr_model import AsrModel
from recipe_guard.runtime.devices import device_of

# A model learns what most transcripts agree on first, and the wrong ones by heart later. So early epochs see what
# the last may have memorised, and late ones clear the valid utterances that were only hard.
_SHARES_OF_TRAINING = (1 / 8, 1 / 4, 1 / 2, 1)


def choose_epochs(available: Sequence[int]) -> list[int]:
    last = max(available)
    return sorted({min(available, key=lambda epoch: abs(epoch - share * last)) for share in _SHARES_OF_TRAINING})


class _Unreduced:
    """A loss backend whose losses come one for each utterance."""

    def __init__(self, backend: ModuleType | None) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._backend, name)
        return lambda *args, **kw: function(*args, **(kw | {"reduction": "none"} if "reduction" in kw else kw))


@torch.no_grad()
def misfit(
    model: AsrModel, features: Tensor, lengths: Tensor, tokens: Sequence[Sequence[int]], backend: ModuleType | None
) -> Tensor:
    """Each utterance's loss per token, its end counting as one. A sum would put every long utterance first.

    CTC is preferred: with no view of the tokens before, it has only the audio to go by.
    """
    device, counts = device_of(model), torch.tensor([len(row) for row in tokens])
    padded = pad_sequence([torch.tensor([*row, BLANK_ID]) for row in tokens], True, BLANK_ID)
    padded = padded[:, : max(int(counts.max()), 1)].contiguous().to(device)
    encoded, frames = model.encoder(features.to(device), lengths.to(device))
    if "ctc" in model.settings.heads:
        log_probs = model.ctc_log_probs(encoded).transpose(0, 1)
        losses = functional.ctc_loss(log_probs, padded, frames.long().cpu(), counts, BLANK_ID, reduction="none")
    else:
        _, losses = model.transducer(encoded, frames, padded, counts.to(device), cast(ModuleType, _Unreduced(backend)))
    return losses.cpu() / (counts + 1)
