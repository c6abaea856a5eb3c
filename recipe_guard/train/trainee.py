"""The one interface of a model that is being trained, and its two kinds. A run asks it, and never for its kind."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.feasibility import wav2vec2_output_frames
from recipe_guard.common.files import Json
from recipe_guard.data.layout import DataDir
from recipe_guard.decode.trained_conformer import TrainedConformer, checkpoint_of, verify
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.decode.trained_wav2vec2 import TrainedWav2Vec2
from recipe_guard.experiment import checkpoints, published
from recipe_guard.experiment.checkpoints import Checkpoint
from recipe_guard.experiment.finetuning import OTHER_TOKENIZER_REMEDY, load_initial_weights
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.plan import TrainingPlan, Wav2Vec2Plan
from recipe_guard.models.asr_model import AsrModel, ModelSettings
from recipe_guard.models.conformer import PRESETS
from recipe_guard.models.tokenizer import SPECIAL_PIECES, Tokenizer
from recipe_guard.models.wav2vec2 import Wav2Vec2Ctc, Wav2Vec2Settings, load_published
from recipe_guard.runtime.random_streams import seed_everything
from recipe_guard.train.optimizer import Muon, make_adamw
from recipe_guard.train.options import TrainOptions

log = logging.getLogger(__name__)

START_AFRESH = "Use another --exp-dir, or remove this one to start afresh."
_CUTS_TO_CENTER_ON = 200
_VOCABULARY_OF_LONG_PIECES = 300  # below it, two pieces hold too little of a word for the transducer's decoder


class Trainee(ABC):
    trained: ClassVar[type[TrainedConformer | TrainedWav2Vec2]]  # the kind of model that it becomes
    output_frames: Callable[[int], int] | None = None  # None has the guard measure them
    usual_keep_epochs: int | None = None  # all

    module: AsrModel | Wav2Vec2Ctc  # on the CPU, with the weights to start from unless the run resumes
    size: str

    def __init__(self, options: TrainOptions, tokenizer: Tokenizer, plan: TrainingPlan) -> None:
        self.options, self.tokenizer, self.plan = options, tokenizer, plan

    @staticmethod
    @abstractmethod
    def module_of(stored_settings: Json) -> AsrModel | Wav2Vec2Ctc:
        """Without trained weights."""

    @abstractmethod
    def start(self) -> None:
        """Build the module for a new run."""

    @abstractmethod
    def resume(self, checkpoint: Checkpoint) -> None:
        """Build the module that the checkpoint's weights fit."""

    @property
    @abstractmethod
    def chosen(self) -> Json:
        """The options that shape it, as auto has settled them. The log shows the first."""

    def make_optimizer(self) -> torch.optim.Optimizer:
        return make_adamw(self.module)

    def meet_the_data(self, sample_features: Callable[[int], list[Tensor]]) -> None:  # noqa: B027
        """Before a new run's first step. `sample_features` gives those of about so many training cuts."""

    def begin(self, experiment: Experiment) -> None:  # noqa: B027
        """Write what its checkpoints will leave out. Only rank 0 of a new run is asked."""

    def set_masking(self, is_on: bool) -> None:  # noqa: B027
        """For a model that masks its own frames. The loader masks fbank."""

    def checkpoint(self) -> Checkpoint:
        return checkpoint_of(self.module, self.tokenizer)

    def as_trained(self, longest_seconds: float) -> TrainedModel:
        module: Any = self.module
        return self.trained(module, self.tokenizer, module.settings.heads, [], longest_seconds)

    def _load_base(self) -> Checkpoint:
        """That of an experiment, a checkpoint or an export."""
        finetuning = self.options.finetuning
        base, path = finetuning.average().load(), finetuning.checkpoint
        checkpoints.require_kind(base, path, ours=True)
        if not finetuning.new_tokenizer:
            verify(path, base, self.tokenizer, DataDir(self.options.data_dir).bpe_model, OTHER_TOKENIZER_REMEDY)
        return base

    def _take_weights(self, base: Checkpoint) -> None:
        finetuning = self.options.finetuning
        load_initial_weights(self.module, base["model"], finetuning.checkpoint, finetuning.new_tokenizer)


class ConformerTrainee(Trainee):
    trained = TrainedConformer
    module: AsrModel
    _optimizer = "muon"

    @staticmethod
    def module_of(stored_settings: Json) -> AsrModel:
        return AsrModel(ModelSettings.from_json(stored_settings))

    def start(self) -> None:
        options = self.options
        if options.finetuning:
            self._build_like(base := self._load_base())
            if options.size not in (None, self.size):
                raise UsageError(
                    f"{options.finetuning.checkpoint} is not of --size {options.size}. Leave that flag out."
                )
            self._take_weights(base)
            return
        self.size = options.size or self.plan.size
        settings = ModelSettings(PRESETS[self.size], options.heads, len(self.tokenizer), has_decoder_dropout=True)
        can_learn_spelling = self.size != "tiny" and len(self.tokenizer) < _VOCABULARY_OF_LONG_PIECES
        self._build(replace(settings, context_size=3) if can_learn_spelling else settings)

    def meet_the_data(self, sample_features: Callable[[int], list[Tensor]]) -> None:
        if not self.options.finetuning and (samples := sample_features(_CUTS_TO_CENTER_ON)):
            self.module.encoder.center_on(samples)

    def resume(self, checkpoint: Checkpoint) -> None:
        options, size, heads = self.options, checkpoint["plan"]["size"], tuple(checkpoint["model_settings"]["heads"])
        if (options.size or size, options.heads) != (size, heads):
            raise RecipeError(
                f"{options.exp_dir} holds a {size} model with {' and '.join(heads)}, but --size and --model "
                f"ask for a {options.size or size} one with {' and '.join(options.heads)}. {START_AFRESH}"
            )
        if options.causal not in (None, is_causal := checkpoint["model_settings"].get("causal", False)):
            kind = "causal" if is_causal else "not causal"
            raise RecipeError(f"{options.exp_dir} holds a model that is {kind}, against --causal. {START_AFRESH}")
        self._build_like(checkpoint)
        self._optimizer = checkpoint.get("optimizer_name", "adamw")

    def make_optimizer(self) -> torch.optim.Optimizer:
        is_muon = self._optimizer == "muon"
        return Muon(self.module, self.module.encoder.hidden_matrices()) if is_muon else make_adamw(self.module)

    def checkpoint(self) -> Checkpoint:
        return super().checkpoint() | {"optimizer_name": self._optimizer}

    @property
    def chosen(self) -> Json:
        return {"size": self.size, "causal": self.module.settings.causal}

    def _build_like(self, checkpoint: Checkpoint) -> None:
        self.size = str(checkpoint["plan"]["size"])
        self._build(ModelSettings.from_json(checkpoint["model_settings"]))

    def _build(self, settings: ModelSettings) -> None:
        options = self.options
        if options.frozen_layers is not None:
            raise UsageError("--frozen-layers is for a model of wav2vec2's kind. All of the Conformer is trained.")
        if options.causal is not None:
            settings = replace(settings, causal=options.causal)
        self.plan = replace(self.plan, given_size=self.size)
        seed_everything(options.seed)
        self.module = AsrModel(
            replace(settings, heads=options.heads, vocab_size=len(self.tokenizer), dropout=options.dropout)
        )


class Wav2Vec2Trainee(Trainee):
    trained = TrainedWav2Vec2
    output_frames = staticmethod(wav2vec2_output_frames)
    usual_keep_epochs = 1  # each has hundreds of megabytes, and after a rate that falls to nothing no average is better
    module: Wav2Vec2Ctc
    plan: Wav2Vec2Plan

    @staticmethod
    def module_of(stored_settings: Json) -> Wav2Vec2Ctc:
        return Wav2Vec2Ctc(Wav2Vec2Settings.from_json(stored_settings))

    def start(self) -> None:
        finetuning = self.options.finetuning
        seed_everything(self.options.seed)
        if folder := finetuning.published_folder:
            keeps_head = self._load_published(folder)
        else:
            base, keeps_head = self._load_base(), not finetuning.new_tokenizer
            self.module = self.module_of(base["model_settings"] | {"vocab_size": len(self.tokenizer)})
            self._take_weights(base)
        self._settle(keeps_head, None)

    def resume(self, checkpoint: Checkpoint) -> None:
        options, self.module = self.options, self.module_of(checkpoint["model_settings"])
        if options.frozen_layers not in (None, frozen := self.module.settings.frozen_layers):
            raise RecipeError(f"{options.exp_dir} holds a model with --frozen-layers {frozen}. {START_AFRESH}")
        self._settle(checkpoint["keeps_head"], frozen)

    @property
    def chosen(self) -> Json:
        return {"frozen_layers": self.module.settings.frozen_layers}

    def begin(self, experiment: Experiment) -> None:
        experiment.save(checkpoints.START, super().checkpoint(), torch.save)

    def set_masking(self, is_on: bool) -> None:
        self.module.encoder.is_masking = is_on

    def checkpoint(self) -> Checkpoint:
        return super().checkpoint() | {
            "model": {name: each.detach() for name, each in self.module.named_parameters() if each.requires_grad},
            "start_fingerprint": checkpoints.fingerprint(self.options.exp_dir / checkpoints.START),
            "keeps_head": self.plan.keeps_head,
        }

    def _load_published(self, folder: Path) -> bool:
        """Returns whether it has its own head, as it does if preparation chose that head's characters."""
        alphabet, pieces = published.alphabet_of(folder), self.tokenizer.pieces
        may_keep_head = bool(alphabet) and not self.options.finetuning.new_tokenizer
        if may_keep_head and any(len(piece) > 1 for piece in pieces if piece not in SPECIAL_PIECES):
            raise UsageError(f"{self.options.data_dir} was not prepared for this base. {OTHER_TOKENIZER_REMEDY}")
        keeps_head = may_keep_head and alphabet.keys() <= set(pieces)
        self.module = load_published(folder, pieces, alphabet if keeps_head else {})
        head = "its own head" if keeps_head else f"a new head of {plural(len(pieces), 'token')}"
        log.info(f"Starting from {published.name_of(folder)}, with {head}.")
        return keeps_head

    def _settle(self, keeps_head: bool, frozen_before: int | None) -> None:
        options, layers = self.options, self.module.settings.layers
        options.require_fit_for_wav2vec2()
        self.size = self.module.settings.transformers["model_type"]
        self.plan = Wav2Vec2Plan(**vars(self.plan), keeps_head=keeps_head, num_epochs=options.num_epochs)
        choices = (frozen_before, options.frozen_layers, self.plan.frozen_layers(layers))
        if (frozen := next(each for each in choices if each is not None)) > layers:
            raise UsageError(f"--frozen-layers {frozen} is more than the model's {layers} layers.")
        self.module.freeze(frozen, options.dropout)


def trainee_kind(options: TrainOptions, resumed: Checkpoint | None) -> type[Trainee]:
    return kind_of(resumed) if resumed else Wav2Vec2Trainee if options.finetuning.is_wav2vec2 else ConformerTrainee


def kind_of(stored: Checkpoint) -> type[Trainee]:
    """Of a checkpoint, or of a `run.json`."""
    return Wav2Vec2Trainee if checkpoints.is_wav2vec2(stored) else ConformerTrainee
