"""Starting a model of either kind from another's weights, so that none stays random in silence."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from recipe_guard.common.console import some
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import Json
from recipe_guard.common.options import option, switch
from recipe_guard.experiment import checkpoints, icefall_repository, published
from recipe_guard.experiment.checkpoints import PORTABLE_FILE, Average
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.provenance import recorded

if TYPE_CHECKING:
    from torch import Tensor, nn

log = logging.getLogger(__name__)

OTHER_TOKENIZER_REMEDY = (
    "Prepare the data with the same --finetune-from, or keep only the encoder with --new-tokenizer true."
)
_ENCODER = "encoder"  # also the beginning of Zipformer's `encoder_embed`


@dataclass(frozen=True)
class Finetuning:
    """The base's name is harmless. Its weights count, as `Provenance.base`."""

    finetune_from: Path | None = option(
        None,
        published.ModelName(),
        "Start from the weights of an experiment, an export, a checkpoint or a published model.",
        harmless=True,
        metavar="EXP|EXPORT|CHECKPOINT|FOLDER|HUB_ID",
    )
    new_tokenizer: bool = switch(False, "Keep only its encoder, under a tokenizer and heads made for the new data.")

    def __post_init__(self) -> None:
        if self.new_tokenizer and not self.finetune_from:
            raise click.UsageError("--new-tokenizer true needs --finetune-from.")
        if self.published_folder:
            published.require_wav2vec2(self.published_folder)

    def __bool__(self) -> bool:
        return self.finetune_from is not None

    @property
    def published_folder(self) -> Path | None:
        """The base, if it is a model as transformers saves one."""
        return self.finetune_from if self.finetune_from and published.model_type(self.finetune_from) else None

    @property
    def is_wav2vec2(self) -> bool:
        """Whether the base is of that kind, as published or as fine-tuned here."""
        return bool(self and (self.published_folder or checkpoints.is_wav2vec2(checkpoints.peek(self.checkpoint))))

    @property
    def checkpoint(self) -> Path:
        """The file that was named, an experiment's last, or the one in an export or an icefall repository."""
        assert self.finetune_from
        if self.finetune_from.is_file():
            return self.finetune_from
        if Experiment(self.finetune_from).is_export():
            if not (weights := self.finetune_from / PORTABLE_FILE).exists():
                raise UsageError(
                    f"{self.finetune_from} is an export without {weights.name}. Export its experiment again."
                )
            return weights
        if epochs := Experiment(self.finetune_from).epochs():
            return epochs[max(epochs)]
        if found := icefall_repository.checkpoint_in(self.finetune_from):
            return found
        raise UsageError(
            f"{self.finetune_from} has no epoch-N.pt or exp/pretrained.pt. Name a checkpoint with --finetune-from."
        )

    @property
    def is_icefall_repository(self) -> bool:
        if not self.finetune_from or not self.finetune_from.is_dir() or self.published_folder:
            return False
        return not Experiment(self.finetune_from).epochs() and self.checkpoint.name != PORTABLE_FILE

    @property
    def bpe_model(self) -> Path:
        """It may not exist, if only a checkpoint was downloaded."""
        beside = Experiment(self.checkpoint.parent).bpe_model
        return beside if beside.exists() else icefall_repository.tokenizer_of(self.checkpoint) or beside

    def average(self) -> Average:
        """An experiment gives the weights that it decodes with, and a checkpoint its own."""
        path = self.checkpoint
        is_alone = path == self.finetune_from or path.name == PORTABLE_FILE or self.is_icefall_repository
        return Average(0, 1, [path]) if is_alone else Experiment(path.parent).average()

    def base(self, exp_dir: Path) -> Json | None:
        """For the record of the experiment in `exp_dir`. Its path is relative, so that a project may be moved."""
        if not self.finetune_from:
            return None
        path = recorded(os.path.relpath(self.finetune_from, exp_dir))
        folder, name = self.published_folder, published.hub_id(self.finetune_from)
        weights = Average(0, 1, published.weight_files(folder)) if folder else self.average()
        record = {"from": path, "weights": weights.fingerprint(), "new_tokenizer": self.new_tokenizer}
        return record | ({"hub_id": name} if name else {})


def load_initial_weights(model: "nn.Module", weights: Mapping[str, "Tensor"], source: Path, only_encoder: bool) -> None:
    """A head that only one of the two models has is named in the log. Any other difference is an error."""
    own = model.state_dict()
    offered = {name: weight for name, weight in weights.items() if name.startswith(_ENCODER) or not only_encoder}
    shared = {*_parts(own)} & {*_parts(offered)} | {part for part in _parts(own) if part.startswith(_ENCODER)}
    for name in (name for name in {**own, **offered} if _part(name) in shared):
        if (there := _shape(offered, name)) != (here := _shape(own, name)):
            remedy = (
                "Leave out the flags that shape the model"
                if name.startswith(_ENCODER)
                else "Name its own tokenizer with --bpe-model, or pass --new-tokenizer true"
            )
            raise RecipeError(f"{source} does not fit this model: {name} is {there} there and {here} here. {remedy}.")
    taken = {name: weight for name, weight in offered.items() if name in own}
    model.load_state_dict(taken, strict=False)
    log.info(f"Starting from {source}, with its {some(_parts(taken), 10)}.")
    warn_of_random_parts(own, taken)
    if unused := _parts(offered.keys() - own.keys()):
        log.info(f"This model has no use for its {some(unused, 10)}.")


def warn_of_random_parts(names: Iterable[str], loaded: Iterable[str]) -> None:
    if untrained := sorted({*_parts(names)} - {*_parts(loaded)}):
        log.warning(f"These parts start from random weights: {some(untrained, 10)}.")


def _part(name: str) -> str:
    return name.partition(".")[0]


def _parts(names: Iterable[str]) -> list[str]:
    return sorted(set(map(_part, names)))


def _shape(weights: Mapping[str, "Tensor"], name: str) -> str:
    return str(tuple(weights[name].shape)) if name in weights else "missing"
