"""A CTC model of wav2vec2's kind: as it was published, or as an experiment has fine-tuned it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from recipe_guard.common.errors import UsageError
from recipe_guard.common.feasibility import WAV2VEC2_SHORTEST_FRAMES, WAV2VEC2_SUBSAMPLING
from recipe_guard.data.text.vocabulary import train_characters
from recipe_guard.decode.front_end import WaveformFrontEnd
from recipe_guard.decode.options import ModelOptions
from recipe_guard.decode.trained_conformer import checkpoint_of, verify
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.experiment import checkpoints, published
from recipe_guard.experiment.checkpoints import Average, Checkpoint
from recipe_guard.experiment.folder import Experiment
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.models.wav2vec2 import Wav2Vec2Ctc, Wav2Vec2Settings, load_published

_PRETRAINED_SECONDS = 20.0  # these models have all heard utterances of about this length


@dataclass
class TrainedWav2Vec2(TrainedModel):
    module: Wav2Vec2Ctc

    front_end = WaveformFrontEnd()
    subsampling, shortest_frames = WAV2VEC2_SUBSAMPLING, WAV2VEC2_SHORTEST_FRAMES
    sherpa_onnx_type = "omnilingual"  # its name for a CTC model of waveforms

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        if published.model_type(folder):
            return True
        epochs = Experiment(folder).epochs()
        return bool(epochs) and checkpoints.is_wav2vec2(checkpoints.peek(epochs[max(epochs)]))

    @classmethod
    def load(cls, folder: Path, options: ModelOptions) -> Self:
        if options.icefall_recipe:
            raise UsageError(f"{folder} holds a model of wav2vec2's kind. Leave out --icefall-recipe.")
        if not published.model_type(folder):
            return cls.averaged(Experiment(folder).average(options.epoch, options.avg), options.bpe_model)
        name = published.name_of(folder)
        published.require_wav2vec2(folder)
        if options.epoch is not None or options.avg:
            raise UsageError(f"{name} is a published model, and has no epochs. Leave out --epoch and --avg.")
        if not (alphabet := published.alphabet_of(folder)):
            raise UsageError(
                f"{name} writes no text: it has no CTC head with a vocab.json of characters. Train one on its encoder "
                "with --finetune-from."
            )
        tokenizer = train_characters(Counter(published.characters_of(alphabet)))
        module = load_published(folder, tokenizer.pieces, alphabet).eval()
        return cls(module, tokenizer, ("ctc",), published.weight_files(folder), _PRETRAINED_SECONDS)

    @classmethod
    def averaged(cls, average: Average, bpe_model: Path | None = None) -> Self:
        own = Experiment(average.paths[-1].parent).bpe_model
        tokenizer, checkpoint, path = Tokenizer.load(bpe_model or own), average.load(), average.paths[-1]
        verify(path, checkpoint, tokenizer, bpe_model or own, f"Its own is {own}; name that with --bpe-model.")
        module = Wav2Vec2Ctc(Wav2Vec2Settings.from_json(checkpoint["model_settings"]))
        checkpoints.load_weights(module, checkpoint["model"], path)
        return cls(module.eval(), tokenizer, ("ctc",), average.paths, _PRETRAINED_SECONDS)

    def forward_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.module.encoder(features, lengths)

    def portable_checkpoint(self) -> Checkpoint:
        return checkpoint_of(self.module, self.tokenizer)

    def trace_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Of one utterance, which is all that sherpa-onnx gives it at a time."""
        return self.module.encoder.of_one(features[0]), (lengths - 1) // self.subsampling

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        return self.module.ctc_log_probs(encoded)
