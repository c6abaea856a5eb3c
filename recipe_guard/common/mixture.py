"""What each epoch draws from each corpus: the one rule, for manifests, Shar and icefall's recipes."""

import zlib
from array import array
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from recipe_guard.common.budget import Amount
from recipe_guard.common.corpora import Corpora, corpus_of, id_prefix, label_of, shares_of
from recipe_guard.common.errors import RecipeError

Rows = NDArray[np.int64]

_MOST_PASSES = 4  # through a corpus in an epoch, or a small one beside a large one would be learnt by heart at once


def shuffled(rows: Rows, seed: str) -> Rows:
    return np.random.RandomState(zlib.crc32(seed.encode())).permutation(rows)  # the same in every version of numpy


class Mixture:
    """The usable rows of each corpus. An epoch follows from them and a seed, so all ranks and resumptions agree."""

    def __init__(self, corpora: Corpora) -> None:
        self.corpora, self.shares = corpora, shares_of(corpora)
        self.sizes = {name: Amount() for name in corpora or [""]}
        self._rows = {name: array("q") for name in self.sizes}

    def add(self, row: int, cut_id: str, seconds: float) -> None:
        if (name := corpus_of(cut_id, self.corpora)) not in self.sizes:
            prefixes = " or ".join(map(id_prefix, self.corpora))
            raise RecipeError(f"train has the cut {cut_id}, of none of its corpora. An id must start with {prefixes}.")
        self._rows[name].append(row)
        self.sizes[name].add(seconds)

    @property
    def draws(self) -> dict[str, int]:
        """How many utterances an epoch takes from each corpus that has any."""
        counts = {name: size.utterances for name, size in self.sizes.items() if size.utterances}
        if not (self.shares and counts):
            return counts
        total = min(sum(counts.values()), *(_MOST_PASSES * counts[name] / self.shares[name] for name in counts))
        return {name: max(round(total * self.shares[name]), 1) for name in counts}

    @property
    def stretch(self) -> float:
        """The hours of an epoch, over those of all the corpora. It is exactly 1 without weights."""
        whole = sum(size.seconds for size in self.sizes.values())
        return sum(self._epoch_of(name).seconds for name in self.draws) / whole if self.shares and whole else 1.0

    def streams(self, epoch: int, seed: int, shuffle: Callable[[Rows, str], Rows] = shuffled) -> list[Rows]:
        """The rows that an epoch takes from each corpus. The first epoch is 1.

        A corpus is gone through again and again, shuffled each time, and an epoch goes on where the last one ended.
        """
        streams = []
        for name, count in self.draws.items():
            rows = np.array(self._rows[name], dtype=np.int64)
            passes_done, start = divmod((epoch - 1) * count, len(rows))
            passes = range(passes_done + 1, passes_done + 2 + (start + count - 1) // len(rows))
            streams.append(np.concatenate([shuffle(rows, f"{seed}-{n}{name}") for n in passes])[start : start + count])
        return streams

    @property
    def weighting(self) -> dict[str, str | None]:
        """For the experiment's record of its options."""
        shares = ", ".join(f"{share:.6g} for {name}" for name, share in self.shares.items())
        return {"train_weight": shares or None} if self.corpora else {}

    def describe(self) -> list[str]:
        """A line for each corpus, if there are weights."""
        return [
            f"{label_of('train', name)}: an epoch draws {self._epoch_of(name)}, which is {self.shares[name]:.1%} of "
            f"its utterances, and {count / self.sizes[name].utterances:.3g} times the corpus."
            for name, count in self.draws.items()
            if self.shares
        ]

    def _epoch_of(self, name: str) -> Amount:
        count, size = self.draws[name], self.sizes[name]
        return Amount(count, size.seconds * count / size.utterances)
