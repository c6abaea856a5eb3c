"""transformers' wav2vec2 or one of its kin, under a CTC head, with the methods of the recipe's `AsrModel`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.common.features import FRAME_SAMPLES
from recipe_guard.common.files import Json
from recipe_guard.experiment.published import config_of, import_transformers, load_pretrained, shape_of
from recipe_guard.models.transducer import expect_blank

_LEAST_VARIANCE = 1e-12  # far below that of a signal of one bit, so that the level does not matter
_MASK = "masked_spec_embed"  # the vector that stands in for a masked frame. Some checkpoints lack it
# Whatever the model was trained with. Skipping a layer would leave the ranks with gradients for different weights.
_REGULARIZATION = {
    "layerdrop": 0.0,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
    "apply_spec_augment": True,
    "mask_feature_prob": 0.0,
    "mask_time_prob": 0.05,
    "mask_time_length": 10,
    "mask_time_min_masks": 0,
}


@dataclass(frozen=True)
class Wav2Vec2Settings:
    transformers: Json  # of its config.json, the model_type and the sizes
    vocab_size: int
    frozen_layers: int = 0  # from the bottom. The convolutions below them are always frozen
    dropout: float = 0.1
    heads: tuple[str, ...] = ("ctc",)
    feature_dim: int = FRAME_SAMPLES

    @classmethod
    def from_json(cls, stored: Json) -> "Wav2Vec2Settings":
        return replace(cls(**stored), heads=tuple(stored["heads"]))

    @property
    def layers(self) -> int:
        return int(self.transformers["num_hidden_layers"])


class Encoder(nn.Module):
    """An utterance gets the same output in any batch. transformers' own `forward` would normalise the padding too."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.is_masking = False  # whether training hides stretches of frames, as SpecAugment does

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`features` has rows of 10 ms of samples."""
        counts = lengths.tolist()
        with torch.no_grad():
            convolved = [self._convolve(rows[:count]) for rows, count in zip(features, counts, strict=True)]
        frames, is_padded = torch.tensor(list(map(len, convolved))), len(set(counts)) > 1
        is_real = (torch.arange(int(frames.max())) < frames[:, None]).to(features.device) if is_padded else None
        return self._transform(pad_sequence(convolved, batch_first=True), is_real), frames.to(lengths.device)

    def of_one(self, rows: Tensor) -> Tensor:
        """(T, samples) to (1, about T / 2, dim), in a form whose trace holds for every length."""
        return self._transform(self._convolve(rows)[None], None)

    def _convolve(self, rows: Tensor) -> Tensor:
        centered = rows.reshape(1, -1) - rows.mean()
        samples = centered * (centered.square().mean() + _LEAST_VARIANCE).rsqrt()
        return self.network.feature_extractor(samples)[0].transpose(0, 1)

    def _transform(self, convolved: Tensor, is_real: Tensor | None) -> Tensor:
        network = self.network
        projected = network.feature_projection(convolved)
        hidden = projected[0] if isinstance(projected, tuple) else projected
        if self.training and self.is_masking and hidden.size(1) > network.config.mask_time_length:
            hidden = network._mask_hidden_states(hidden, attention_mask=is_real)
        return network.encoder(hidden, attention_mask=is_real)[0]


class Wav2Vec2Ctc(nn.Module):
    def __init__(self, settings: Wav2Vec2Settings) -> None:
        """The encoder's weights are left unset, since they are always loaded."""
        super().__init__()
        self.settings = settings
        transformers = import_transformers("A model of wav2vec2's kind")
        from transformers.initialization import no_init_weights

        with no_init_weights():
            self.encoder = Encoder(transformers.AutoModel.from_config(_config(settings.transformers)))
        self.ctc = expect_blank(nn.Linear(self.encoder.network.config.hidden_size, settings.vocab_size))
        self.freeze(settings.frozen_layers, settings.dropout)

    def freeze(self, layers: int, dropout: float) -> None:
        """Dropout in a frozen part would cost time, and teach it nothing."""
        self.settings = replace(self.settings, frozen_layers=layers, dropout=dropout)
        network = self.encoder.network
        learning = network.encoder.layers[layers:] if layers else network
        network.requires_grad_(False)
        learning.requires_grad_(True)
        network.feature_extractor.requires_grad_(False)
        for part, probability in ((network, 0.0), (learning, dropout)):
            for name, module in part.named_modules():
                if isinstance(module, nn.Dropout) and not name.endswith("intermediate_dropout"):  # wide, so slow
                    module.p = probability

    @torch.no_grad()
    def take_head(self, head: nn.Linear, rows: Sequence[int | None]) -> None:
        """`rows` has each token's row of `head`. A token without one gets their mean, which is never the likeliest."""
        for own, taken in ((self.ctc.weight, head.weight), (self.ctc.bias, head.bias)):
            own.copy_(torch.stack([taken.mean(0) if row is None else taken[row] for row in rows]))

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        return self.ctc(encoded).float().log_softmax(-1)

    def forward(self, features: Tensor, lengths: Tensor, tokens: Sequence[Sequence[int]], _: Any) -> dict[str, Tensor]:
        """The loss, summed over the batch."""
        encoded, frames = self.encoder(features, lengths)
        targets = torch.tensor([token for row in tokens for token in row], dtype=torch.int64).to(features.device)
        log_probs, counts = self.ctc_log_probs(encoded).transpose(0, 1), torch.tensor(list(map(len, tokens)))
        return {"ctc_loss": functional.ctc_loss(log_probs, targets, frames, counts, BLANK_ID, reduction="sum")}


def load_published(folder: Path, pieces: Sequence[str], alphabet: Mapping[str, int]) -> Wav2Vec2Ctc:
    """Under a head for `pieces`. It is the published head, given that head's `alphabet`, and otherwise new."""
    config, may_lack = _config(config_of(folder)), [_MASK] if alphabet else [_MASK, "lm_head"]
    published, unset = load_pretrained("AutoModelForCTC", folder, config, may_lack)
    if any(_MASK in name for name in unset):
        nn.init.zeros_(getattr(published.base_model, _MASK))
    model = Wav2Vec2Ctc(Wav2Vec2Settings(shape_of(config.to_dict()), len(pieces)))
    model.encoder.network.load_state_dict(published.base_model.state_dict())
    if alphabet:
        model.take_head(published.lm_head, [alphabet.get(piece) for piece in pieces])
    return model


def _config(stored: Json) -> Any:
    return import_transformers(stored["model_type"]).AutoConfig.for_model(**shape_of(stored) | _REGULARIZATION)
