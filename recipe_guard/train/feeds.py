"""Where the training batches come from: manifests, whose cuts can be loaded in any order, or Shar shards."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from recipe_guard.common.batch import Batch
from recipe_guard.common.corpora import Corpora
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import Json, digest, file_digest
from recipe_guard.common.mixture import Mixture
from recipe_guard.data.cut_table import CutTable, audio_hash_of, source_of, text_of
from recipe_guard.data.foreign_cuts import build_cut, is_in_a_shard
from recipe_guard.data.layout import DataDir
from recipe_guard.data.shar import Damage, Index, Survey
from recipe_guard.decode.front_end import FrontEnd
from recipe_guard.guards.cut_filter import CutFilter
from recipe_guard.loading.buckets import Buckets
from recipe_guard.loading.loader import (
    Augmentation,
    NamedCut,
    features_from_shard,
    load_batch,
    load_batches,
    load_features,
)
from recipe_guard.loading.shar_loader import SharLoader
from recipe_guard.loading.shar_plan import Batching, Catalog, Plan
from recipe_guard.runtime.loader_workers import worker_options
from recipe_guard.runtime.ranks import Ranks

_SHARDS_TO_SAMPLE = 10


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
    front_end: FrontEnd


@dataclass(frozen=True)
class UsedCuts:
    rows: Sequence[int]
    seconds: Sequence[float]  # of those rows
    token_counts: Sequence[int]  # of those rows
    text_of: Callable[[int], str | None]  # a row


class ManifestFeed:
    readers = 1  # how many fill their buckets apart from each other. One plan serves all ranks

    def __init__(self, table: CutTable, loading: Loading, corpora: Corpora | None = None) -> None:
        self._table, self._loading, self.seconds = table, loading, sum(table.seconds)
        self.mixture = Mixture(corpora or {})

    @classmethod
    def of_train(cls, data: DataDir, loading: Loading) -> "ManifestFeed":
        table = CutTable.read(*data.train_manifests())
        if any(map(is_in_a_shard, table.lines)):
            raise UsageError(f"{data.root} was prepared to train from your shards where they lie. Pass --shar true.")
        return cls(table, loading, data.corpora())

    def select(self, cut_filter: CutFilter) -> UsedCuts:
        """Choose the cuts to use. The other methods come after this one."""
        table, rows, token_counts = self._table, [], []
        for row, name in enumerate(table.ids):
            facts = table.seconds[row], table.texts[row], partial(table.source, row), table.audio_hashes[row]
            count = cut_filter.count_tokens(name, *facts)
            if count is not None:
                rows.append(row)
                token_counts.append(count)
                self.mixture.add(row, name, table.seconds[row])
        self.used = UsedCuts(rows, [table.seconds[row] for row in rows], token_counts, table.texts.__getitem__)
        return self.used

    def fingerprint(self) -> str:
        """Of all that the order of an epoch depends on, beside the buckets and the seed."""
        ids = [self._table.ids[row] for row in self.used.rows]
        return digest(ids, self.used.seconds, *self.mixture.shares.values())

    def sample_features(self, count: int) -> list[torch.Tensor]:
        """Of about `count` cuts from all over the table."""
        samples = []
        for row in range(0, len(self._table), max(1, len(self._table) // count)):
            with suppress(Exception):  # the guards will report it
                samples.append(load_features(build_cut(self._table.cut(row))))
        return samples

    def count_batches(self, buckets: Buckets) -> int:
        """In an epoch, of all ranks together."""
        return buckets.count_batches([self._table.seconds[row] for row in self._rows_of(1)])

    def rest_of_epoch(
        self, buckets: Buckets, position: Position, augmentation: Augmentation | None
    ) -> tuple[Iterable[Batch | None], int]:
        """This rank's steps from `position` on, and the number of batches in the whole epoch, of all ranks."""
        seed = f"{self._loading.seed}-{position.epoch}"
        plan = buckets.batches(self._rows_of(position.epoch), self._table.seconds, seed)
        return self._load(plan[position.batches_done :], augmentation), len(plan)

    def bookmark(self) -> None:
        """The count of batches is enough."""

    def unaugmented(self, buckets: Buckets) -> Iterable[Batch | None]:
        """The same batches each time, for validation."""
        return self._load(buckets.batches(self.used.rows, self._table.seconds, ""), None)

    def _rows_of(self, epoch: int) -> Sequence[int]:
        if not self.mixture.shares:
            return self.used.rows
        return [int(row) for stream in self.mixture.streams(epoch, self._loading.seed) for row in stream]

    def _load(self, plan: Sequence[list[int]], augmentation: Augmentation | None) -> Iterable[Batch | None]:
        """This rank's share. Where the batches do not go round, it gets None rather than a duplicate."""
        loading, ranks = self._loading, self._loading.ranks
        own = [*plan, *[[]] * (-len(plan) % ranks.world_size)][ranks.rank :: ranks.world_size]
        how = loading.workers, loading.guarded, loading.pin_memory, loading.front_end.of_cut
        return load_batches(self._table, own, augmentation, *how)


class SharFeed:
    def __init__(self, data: DataDir, loading: Loading, buffer_size: int) -> None:
        self._index, self._folder, self._corpora = Index.load(data), data.shar, data.corpora()
        self._loading, self._buffer_size = loading, buffer_size
        self.seconds, self.readers = self._index.seconds, loading.ranks.world_size * max(loading.workers, 1)
        if loading.front_end.needs_audio and any(each.field == "features" for each in self._index.shards):
            raise UsageError(
                f"The shards of {data.root} hold features, and this model needs audio. Prepare them with the same "
                "--finetune-from."
            )
        self._loader: SharLoader | None = None
        self._augmentation: Augmentation | None = None

    def select(self, cut_filter: CutFilter) -> UsedCuts:
        entries, token_counts, nameless = self._index.shards, array("i"), list[Fault]()
        shards = [entry.shard(self._folder) for entry in entries]

        def choose(number: int, found: Survey) -> list[bool]:
            entry, manifest, counts = entries[number], shards[number].cuts, list[int | None]()
            ours = set(range(entry.count)).difference(entry.skipped)
            if not found.lists_all:  # if the tar breaks off too, only the index knows that there were more cuts
                damage, known = Damage(f"{manifest} and its tar both break off"), len(found.cuts) + len(found.unlisted)
                seconds = self.seconds / sum(each.count - len(each.skipped) for each in entries)
                places = (f"{entry.id_prefix}{manifest}:{n + 1}" for n in sorted(ours) if n >= known)
                nameless.extend(damage.fault(place, seconds) for place in places)
            elif file_digest(manifest) != entry.version:
                raise RecipeError(f"{manifest} has changed. Run `recipe-guard prepare --shar true` again.")
            for index, cut in enumerate(found.cuts):
                facts = cut["duration"], text_of(cut), partial(source_of, cut), audio_hash_of(cut)
                name = entry.id_prefix + _name_of(cut)
                counts.append(cut_filter.count_tokens(name, *facts) if index in ours else None)
            token_counts.extend(count or 0 for count in counts)
            return [count is not None for count in counts]

        self._catalog = catalog = Catalog(shards, choose, _name_of, self._corpora)
        self.mixture = catalog.mixture
        cut_filter.leave_out(*catalog.lost, *nameless, *self._index.unwritten)
        rows = np.flatnonzero(catalog.usable)
        columns = array("q", rows), array("d", catalog.seconds[rows]), array("i", np.asarray(token_counts)[rows])
        return UsedCuts(*columns, lambda row: text_of(catalog.listed(row)))

    def fingerprint(self) -> str:
        return digest(self._catalog.fingerprint, self._buffer_size, *self.mixture.shares.values())

    def sample_features(self, count: int) -> list[torch.Tensor]:
        """From the front of a few shards, which is all that is cheap to reach."""
        catalog, samples = self._catalog, []
        starts = catalog.starts[:-1][:: -(-len(catalog.shards) // _SHARDS_TO_SAMPLE)]
        rows = np.flatnonzero(catalog.usable)
        chosen = np.add.outer(np.searchsorted(rows, starts), np.arange(count // len(starts)))
        for cut in catalog.read(rows[np.unique(chosen[chosen < len(rows)])]):
            with suppress(Exception):  # the guards will report it
                samples.append(features_from_shard(cut))
        return samples

    def count_batches(self, buckets: Buckets) -> int:
        ranks, batching = self._loading.ranks.world_size, self._batching(buckets)
        plan = Plan(self._catalog, self._catalog.streams(batching, 1), batching, 1, ranks, self.readers // ranks)
        return plan.steps * ranks

    def rest_of_epoch(
        self, buckets: Buckets, position: Position, augmentation: Augmentation | None
    ) -> tuple[Iterable[Batch | None], int]:
        loading, ranks = self._loading, self._loading.ranks
        self._augmentation = augmentation
        if self._loader is None:
            what = self._catalog, self._batching(buckets), self._collate, loading.guarded
            options = worker_options(loading.workers, loading.pin_memory)
            self._loader = SharLoader(*what, ranks.rank, ranks.world_size, **options)
        if position.bookmark:
            self._loader.load_state_dict(position.bookmark)
        self._loader.set_epoch(position.epoch)
        return self._loader, position.batches_done + len(self._loader) * ranks.world_size

    def bookmark(self) -> Json | None:
        """For the position after the batch that was handed out last."""
        return None if self._loader is None else self._loader.state_dict()

    def _batching(self, buckets: Buckets) -> Batching:
        return Batching(buckets, self._buffer_size, self._loading.seed)

    def _collate(self, cuts: list[Any], number: int) -> Batch:
        named = [_named(cut) for cut in cuts]
        augment = self._augmentation.seeded_for(number, [cut.id for cut in named]) if self._augmentation else None
        return load_batch(named, augment, self._loading.guarded, self._loading.front_end.of_shard)


Feed = ManifestFeed | SharFeed


def _name_of(cut: Json) -> str:
    """As in the ledger, which goes by supervisions."""
    supervisions = cut.get("supervisions") or []
    return str(supervisions[0]["id"] if len(supervisions) == 1 else cut["id"])


def _named(cut: Any) -> NamedCut:
    own = cut.supervisions[0] if len(cut.supervisions) == 1 else cut
    return NamedCut(own.id, cut.duration, (own.custom or {}).get("source", cut.shard_origin), lambda: cut)
