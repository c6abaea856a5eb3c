"""How far an error rate, or the difference between two, is the luck of the test set (Bisani and Ney, 2004)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Verdict = Literal["a_better", "b_better", "unclear"]

_PAIRED_SAMPLES = 10_000
# Five fair coins fall alike more than one time in twenty, whatever a bootstrap of them says.
FEWEST_CHANGED = 6


def resampled_totals(rows: Sequence[tuple[int, int]], samples: int) -> NDArray[np.int64]:
    """The sum of each column, shaped (2, samples), when as many rows are drawn with replacement."""
    # Equal rows are drawn together, so that a large set costs little more than a small one.
    kinds = Counter(rows)
    shares = np.array(list(kinds.values())) / len(rows)
    draws = np.random.default_rng(0).multinomial(len(rows), shares, samples)
    return (draws @ np.array(list(kinds))).T


@dataclass(frozen=True)
class Change:
    """The errors of two results, A and B, on the same references."""

    errors_a: int
    errors_b: int
    ref_units: int

    @property
    def added_errors(self) -> int:
        return self.errors_b - self.errors_a

    def percent(self, errors: int) -> float:
        return 100 * errors / max(self.ref_units, 1)


@dataclass(frozen=True)
class Difference(Change):
    """The change over a whole set. Both results are given the same draws of its utterances."""

    utterances_better: int  # in B
    utterances_worse: int
    interval: tuple[float, float]  # 95%, of B's rate less A's, in points
    chance_b_better: float

    @classmethod
    def of(cls, utterances: Sequence[Change]) -> "Difference":
        added, units = resampled_totals([(each.added_errors, each.ref_units) for each in utterances], _PAIRED_SAMPLES)
        low, high = np.percentile(100 * added / np.maximum(units, 1), [2.5, 97.5])
        return cls(
            errors_a=sum(each.errors_a for each in utterances),
            errors_b=sum(each.errors_b for each in utterances),
            ref_units=sum(each.ref_units for each in utterances),
            utterances_better=sum(each.added_errors < 0 for each in utterances),
            utterances_worse=sum(each.added_errors > 0 for each in utterances),
            interval=(float(low), float(high)),
            chance_b_better=float(np.mean(added < 0) + np.mean(added == 0) / 2),
        )

    @property
    def utterances_changed(self) -> int:
        return self.utterances_better + self.utterances_worse

    @property
    def verdict(self) -> Verdict:
        low, high = self.interval
        if self.utterances_changed < FEWEST_CHANGED or low <= 0 <= high:
            return "unclear"
        return "b_better" if high < 0 else "a_better"
