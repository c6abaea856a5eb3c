"""The stateless transducer head (Ghodsi et al., 2020), trained with the pruned loss."""

import math
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.losses import builtin

_INITIAL_ODDS_OF_BLANK = 7
_PRUNE_RANGE = 5


def expect_blank(layer: nn.Linear) -> nn.Linear:
    """Have an output layer start out expecting blank, as most frames are.

    Left to learn that, the encoder does so by making all its frames alike, and takes many epochs to recover.
    """
    with torch.no_grad():
        layer.bias[BLANK_ID] = math.log(_INITIAL_ODDS_OF_BLANK * layer.out_features)
    return layer


class TransducerHead(nn.Module):
    """All that the loss, the searches and the export use. Each layer takes any leading dimensions."""

    context_size: int
    encoder_projection: nn.Linear
    decoder_projection: nn.Linear
    output: nn.Linear
    simple_am: nn.Linear  # with `simple_lm`, the additive joiner by which the pruned loss finds its band
    simple_lm: nn.Linear

    def decoder(self, contexts: Tensor) -> Tensor:
        """The last tokens (..., context_size), with blanks before the first, to (..., dim)."""
        raise NotImplementedError

    def joiner(self, projected_encoder: Tensor, projected_decoder: Tensor) -> Tensor:
        return self.output(torch.tanh(projected_encoder + projected_decoder))

    def forward(
        self,
        encoded: Tensor,
        lengths: Tensor,
        tokens: Tensor,
        counts: Tensor,
        backend: ModuleType,
        reduction: str = "sum",
    ) -> tuple[Tensor, Tensor]:
        """The simple and the pruned loss. `counts` are of the tokens. `backend` is k2 or the built-in loss."""
        # k2 asserts on no tokens and on more tokens than frames, and warns of fewer tokens than the range.
        lacking = min(_PRUNE_RANGE, encoded.size(1)) - tokens.size(1)
        tokens = functional.pad(tokens, (0, max(lacking, 0)), value=BLANK_ID)
        contexts = functional.pad(tokens, (self.context_size, 0), value=BLANK_ID).unfold(1, self.context_size, 1)
        decoded = self.decoder(contexts)
        boundary = functional.pad(torch.stack([counts, lengths], 1).long(), (2, 0))
        common = {"symbols": tokens, "termination_symbol": BLANK_ID, "boundary": boundary, "reduction": reduction}
        common["rnnt_type"] = "modified"  # a token takes a frame, as it does in the searches

        # No smoothing. It keeps `lm` from learning to hold back the token just emitted; on a small corpus the
        # simple joiner then finds no alignments, and the band misleads the real one.
        lm, am = _readable(self.simple_lm(decoded), backend), _readable(self.simple_am(encoded), backend)
        with torch.autocast(encoded.device.type, enabled=False):
            simple, shares = backend.rnnt_loss_smoothed(
                lm=lm, am=am, lm_only_scale=0.0, am_only_scale=0.0, return_grad=True, **common
            )
        ranges = backend.get_rnnt_prune_ranges(*shares, boundary, _PRUNE_RANGE)
        pruned_inputs = backend.do_rnnt_pruning(
            self.encoder_projection(encoded), self.decoder_projection(decoded), ranges
        )
        logits = _readable(self.joiner(*pruned_inputs), backend)
        with torch.autocast(encoded.device.type, enabled=False):
            return simple, backend.rnnt_loss_pruned(logits=logits, ranges=ranges, **common)


class Transducer(TransducerHead):
    def __init__(self, encoder_dim: int, dim: int, vocab_size: int, context_size: int, dropout: float) -> None:
        super().__init__()
        self.context_size = context_size
        self.embedding = nn.Embedding(vocab_size, dim)
        self.dropout = nn.Dropout(dropout)
        self.context = nn.Linear(context_size * dim, dim)
        self.encoder_projection = nn.Linear(encoder_dim, dim)
        self.decoder_projection = nn.Linear(dim, dim)
        self.output = expect_blank(nn.Linear(dim, vocab_size))
        self.simple_am = expect_blank(nn.Linear(encoder_dim, vocab_size))
        self.simple_lm = nn.Linear(dim, vocab_size)

    def decoder(self, contexts: Tensor) -> Tensor:
        return self.dropout(self.context(self.dropout(self.embedding(contexts)).flatten(-2)).relu())


def _readable(scores: Tensor, backend: ModuleType) -> Tensor:
    """k2 needs a copy in float32. The built-in loss widens half precision as it reads."""
    return scores if backend is builtin else scores.float()
