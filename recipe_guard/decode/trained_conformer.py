"""The recipe's own Conformer. Its checkpoints are tied to the tokenizer and the features that it was trained with."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.features import FEATURE_SETTINGS
from recipe_guard.common.files import FORMAT_VERSION, digest
from recipe_guard.decode.options import ModelOptions
from recipe_guard.decode.streaming import StreamingEncoder
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.experiment.checkpoints import Average, Checkpoint, load_weights, peek, require_kind
from recipe_guard.experiment.folder import Experiment
from recipe_guard.models.asr_model import AsrModel, ModelSettings
from recipe_guard.models.causal import CausalConformer, StreamingConformer
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.models.transducer import TransducerHead
from recipe_guard.models.wav2vec2 import Wav2Vec2Ctc


@dataclass
class TrainedConformer(TrainedModel):
    module: AsrModel

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        return True

    @classmethod
    def load(cls, exp_dir: Path, options: ModelOptions) -> Self:
        if options.icefall_recipe:
            raise UsageError(f"{exp_dir} holds recipe_guard's own Conformer. Leave out --icefall-recipe.")
        return cls.averaged(Experiment(exp_dir).average(options.epoch, options.avg), options.bpe_model)

    @classmethod
    def averaged(cls, average: Average, bpe_model: Path | None = None) -> Self:
        own = Experiment(average.paths[-1].parent).bpe_model
        tokenizer, remedy = Tokenizer.load(bpe_model or own), f"Its own is {own}; name that with --bpe-model."
        checkpoint, path = average.load(), average.paths[-1]
        verify(path, checkpoint, tokenizer, bpe_model or own, remedy)
        load_weights(
            module := AsrModel(ModelSettings.from_json(checkpoint["model_settings"])), checkpoint["model"], path
        )
        return cls(module.eval(), tokenizer, module.settings.heads, average.paths, checkpoint["plan"]["bounds"][-1])

    def forward_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.module.encoder(features, lengths)

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        return self.module.ctc_log_probs(encoded)

    @property
    def transducer(self) -> TransducerHead:
        return self.module.transducer

    def portable_checkpoint(self) -> Checkpoint:
        return checkpoint_of(self.module, self.tokenizer) | {
            "plan": {"size": peek(self.checkpoints[-1])["plan"]["size"]}
        }

    @property
    def sherpa_onnx_type(self) -> str:
        return "zipformer2" if self.module.settings.causal else "conformer"  # see StreamingConformer

    def streaming(self, chunk_size: int | None, left_context_frames: int | None) -> StreamingEncoder | None:
        if not isinstance(encoder := self.module.encoder, CausalConformer):
            return None
        return StreamingConformer(encoder, chunk_size, left_context_frames)


def checkpoint_of(model: AsrModel | Wav2Vec2Ctc, tokenizer: Tokenizer) -> Checkpoint:
    return {
        "model": model.state_dict(),
        "format_version": FORMAT_VERSION,
        "model_settings": asdict(model.settings),
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "features_fingerprint": digest(FEATURE_SETTINGS),
    }


def verify(path: Path, checkpoint: Checkpoint, tokenizer: Tokenizer, tokenizer_path: Path, remedy: str) -> None:
    require_kind(checkpoint, path, ours=True)
    if checkpoint["tokenizer_fingerprint"] != tokenizer.fingerprint:
        sizes = f"{len(tokenizer)} pieces, against {checkpoint['model_settings']['vocab_size']}"
        raise RecipeError(
            f"{path} was trained with another tokenizer than {tokenizer_path} ({sizes}, and not the same). {remedy}"
        )
    if checkpoint["features_fingerprint"] != digest(FEATURE_SETTINGS):
        raise RecipeError(f"{path} was trained on other features than {FEATURE_SETTINGS}. {remedy}")
