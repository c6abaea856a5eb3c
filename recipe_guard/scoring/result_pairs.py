"""Which result folders to compare, when a user names two of them or two experiments."""

import logging
from pathlib import Path

from recipe_guard.common.console import some
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.history import read_history

log = logging.getLogger(__name__)


def pair_results(a: Path, b: Path) -> list[tuple[Path, Path]]:
    """An experiment's results are paired by their set and method."""
    in_a, in_b = _results_in(a), _results_in(b)
    shared = sorted(in_a.keys() & in_b.keys())
    if [*in_a.values(), *in_b.values()] == [a, b]:
        pairs = [(a, b)]
    elif not (pairs := [(in_a[name], in_b[name]) for name in shared]):
        raise RecipeError(
            f"No set was decoded with the same method in both: {a} has {some(list(in_a))}, and {b} has "
            f"{some(list(in_b))}. Name two result folders, as in EXP/decode/SET/METHOD."
        )
    elif a not in in_a.values() and b not in in_b.values() and (unpaired := sorted(in_a.keys() ^ in_b.keys())):
        log.warning(f"In only one of the two, and so not compared: {some(unpaired)}.")
    for folder in dict.fromkeys(folder for pair in pairs for folder in pair):
        _warn_if_trained_since(folder)
    return pairs


def _results_in(folder: Path) -> dict[str, Path]:
    """By `set/method`."""
    scores = [*folder.glob("score.json")] or sorted(folder.glob("decode/*/*/score.json"))
    if not scores:
        raise RecipeError(
            f"{folder} has neither a score.json nor a decode/SET/METHOD/score.json. Name a result folder whose "
            "decoding has finished, or an experiment that has one."
        )
    return {"/".join(path.parent.resolve().parts[-2:]): path.parent for path in scores}


def _warn_if_trained_since(folder: Path) -> None:
    exp_dir = folder.resolve().parent.parent.parent
    if (folder / "score.json").stat().st_mtime < read_history(exp_dir).trained_until:
        log.warning(f"{folder} is out of date: the model has been trained further, or afresh, since it was written.")
