"""Starting a model of either kind from another's weights, so that none stays random in silence."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor, nn

from recipe_guard.common.console import some
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.finite import non_finite_names

log = logging.getLogger(__name__)

_ENCODER = "encoder"  # also the beginning of Zipformer's `encoder_embed`


def load_initial_weights(model: nn.Module, weights: Mapping[str, Tensor], source: Path, only_encoder: bool) -> None:
    """A head that only one of the two models has is named in the log. Any other difference is an error."""
    own = model.state_dict()
    offered = {name: weight for name, weight in weights.items() if name.startswith(_ENCODER) or not only_encoder}
    shared = {*_parts(own)} & {*_parts(offered)} | {part for part in _parts(own) if part.startswith(_ENCODER)}
    for name in (name for name in {**own, **offered} if _part(name) in shared):
        if (theirs := _shape(offered, name)) != (ours := _shape(own, name)):
            remedy = (
                "Leave out the flags that shape the model"
                if name.startswith(_ENCODER)
                else "Name its own tokenizer with --bpe-model, or pass --new-tokenizer true"
            )
            raise RecipeError(f"{source} does not fit this model: {name} is {theirs} there and {ours} here. {remedy}.")
    taken = {name: weight for name, weight in offered.items() if name in own}
    if names := non_finite_names(taken):
        raise RecipeError(f"{source} has weights that are not finite, the first being {names[0]}. Name another.")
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


def _shape(weights: Mapping[str, Tensor], name: str) -> str:
    return str(tuple(weights[name].shape)) if name in weights else "missing"
