"""How much a language model counts, and how that is chosen."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Weights(NamedTuple):
    ngram_lm_scale: float
    word_bonus: float  # makes up for the cost of each word, which would favour deletions


USUAL_WEIGHTS = Weights(0.3, 0.5)

_SCALES = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.3, 1.6)
_BONUSES = (-3.0, -2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0)
_FIRST_TRIALS = (Weights(0.0, 0.0), USUAL_WEIGHTS, Weights(0.6, 1.0), Weights(1.0, 2.0))


def search_weights(
    count_errors: Callable[[Sequence[Weights]], list[int]], scale: float | None, bonus: float | None
) -> dict[Weights, int]:
    """The errors of each that was tried, the best first. A given `scale` or `bonus` stays as it is.

    It goes downhill on a grid, from the best of a few points that lie far apart.
    """
    scales, bonuses = _SCALES if scale is None else (scale,), _BONUSES if bonus is None else (bonus,)
    errors: dict[Weights, int] = {}
    trials = [
        Weights(_nearest(scales, each.ngram_lm_scale), _nearest(bonuses, each.word_bonus)) for each in _FIRST_TRIALS
    ]
    while trials := [each for each in dict.fromkeys(trials) if each not in errors]:
        errors |= zip(trials, count_errors(trials), strict=True)
        errors = {each: errors[each] for each in sorted(errors, key=lambda each: (errors[each], _oddness(each)))}
        best = next(iter(errors))
        trials = [Weights(each, best.word_bonus) for each in _around(scales, best.ngram_lm_scale)]
        trials += [Weights(best.ngram_lm_scale, each) for each in _around(bonuses, best.word_bonus)]
    return errors


def _nearest(grid: Sequence[float], value: float) -> float:
    return min(grid, key=lambda each: abs(each - value))


def _around(grid: Sequence[float], value: float) -> Sequence[float]:
    return grid[max(grid.index(value) - 1, 0) : grid.index(value) + 2]


def _oddness(weights: Weights) -> tuple[float, ...]:
    """Where dev cannot tell two apart, the more usual one wins."""
    return tuple(abs(own - usual) for own, usual in zip(weights, USUAL_WEIGHTS, strict=True))
