"""Where the training batches come from: manifests, whose cuts can be loaded in any order, or Shar shards."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from recipe_guard.common.batch import Batch
from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import Json, digest
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.foreign_cuts import is_in_a_shard
from recipe_guard.data.layout import DataDir
from recipe_guard.guards.cut_filter import CutFilter
from recipe_guard.loading.buckets import Buckets
from recipe_guard.loading.loader import Augmentation, load_batches, sample_features
from recipe_guard.runtime.ranks import Ranks


@dataclass
class Position:
    epoch: int = 1
    batches_done: int = 0  # of this epoch, by all ranks together
    step: int = 0
    bookmark: Json | None = None  # what the feed needs beyond that to find its place


@dataclass(frozen=True)
class Loading:
    ranks: Ranks
    workers: int  # of each rank
    guarded: bool
    seed: int
    pin_memory: bool


@dataclass(frozen=True)
class UsedCuts:
    rows: Sequence[int]
    seconds: Sequence[float]  # of those rows
    token_counts: Sequence[int]  # of those rows
    text_of: Callable[[int], str | None]  # a row


class Feed(Protocol):
    seconds: float  # of all its cuts, used or not
    readers: int  # how many fill their buckets apart from each other

    def select(self, cut_filter: CutFilter) -> UsedCuts:
        """Choose the cuts to use. The other methods come after this one."""

    def fingerprint(self) -> str:
        """Of all that the order of an epoch depends on, beside the buckets and the seed."""

    def sample_features(self, count: int) -> list[torch.Tensor]: ...

    def count_batches(self, buckets: Buckets) -> int:
        """In an epoch, of all ranks together."""

    def rest_of_epoch(
        self, buckets: Buckets, position: Position, augmentation: Augmentation | None
    ) -> tuple[Iterable[Batch | None], int]:
        """This rank's steps from `position` on, and the number of batches in the whole epoch, of all ranks."""

    def bookmark(self) -> Json | None:
        """For the position after the batch that was handed out last."""


class ManifestFeed:
    readers = 1  # one plan serves all ranks

    def __init__(self, table: CutTable, loading: Loading) -> None:
        self._table, self._loading, self.seconds = table, loading, sum(table.seconds)

    @classmethod
    def of_train(cls, data: DataDir, loading: Loading) -> "ManifestFeed":
        table = CutTable.read(*data.train_manifests())
        if any(map(is_in_a_shard, table.lines)):
            raise UsageError(f"{data.root} was prepared to train from your shards where they lie. Pass --shar true.")
        return cls(table, loading)

    def select(self, cut_filter: CutFilter) -> UsedCuts:
        table, rows, token_counts = self._table, [], []
        for row, name in enumerate(table.ids):
            facts = table.seconds[row], table.texts[row], partial(table.source, row), table.audio_hashes[row]
            count = cut_filter.count_tokens(name, *facts)
            if count is not None:
                rows.append(row)
                token_counts.append(count)
        self.used = UsedCuts(rows, [table.seconds[row] for row in rows], token_counts, table.texts.__getitem__)
        return self.used

    def fingerprint(self) -> str:
        return digest([self._table.ids[row] for row in self.used.rows], self.used.seconds)

    def sample_features(self, count: int) -> list[torch.Tensor]:
        return sample_features(self._table, count)

    def count_batches(self, buckets: Buckets) -> int:
        return buckets.count_batches(self.used.seconds)

    def rest_of_epoch(
        self, buckets: Buckets, position: Position, augmentation: Augmentation | None
    ) -> tuple[Iterable[Batch | None], int]:
        plan = self._plan(buckets, f"{self._loading.seed}-{position.epoch}")
        return self._load(plan[position.batches_done :], augmentation), len(plan)

    def bookmark(self) -> None:
        """The count of batches is enough."""

    def unaugmented(self, buckets: Buckets) -> Iterable[Batch | None]:
        """The same batches each time, for validation."""
        return self._load(self._plan(buckets, ""), None)

    def _plan(self, buckets: Buckets, seed: str) -> list[list[int]]:
        return buckets.batches(self.used.rows, self._table.seconds, seed)

    def _load(self, plan: Sequence[list[int]], augmentation: Augmentation | None) -> Iterable[Batch | None]:
        """This rank's share. Where the batches do not go round, it gets None rather than a duplicate."""
        loading, ranks = self._loading, self._loading.ranks
        own = [*plan, *[[]] * (-len(plan) % ranks.world_size)][ranks.rank :: ranks.world_size]
        return load_batches(self._table, own, augmentation, loading.workers, loading.guarded, loading.pin_memory)
