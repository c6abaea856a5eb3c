"""Training batches from Shar shards. Of each cut, only a few numbers stay in memory."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from recipe_guard.common.batch import Batch
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import Json, digest, file_digest
from recipe_guard.data.cut_table import audio_hash_of, source_of, text_of
from recipe_guard.data.layout import DataDir
from recipe_guard.data.shar.catalog import Catalog
from recipe_guard.data.shar.index import Index
from recipe_guard.data.shar.shards import Damage, Shard
from recipe_guard.data.shar.survey import read_manifest
from recipe_guard.guards.cut_filter import CutFilter
from recipe_guard.loading.buckets import Buckets
from recipe_guard.loading.loader import Augmentation, NamedCut, features_from_shard, load_batch
from recipe_guard.loading.shar_loader import SharLoader
from recipe_guard.loading.shar_plan import Batching, Plan
from recipe_guard.runtime.loader_workers import worker_options
from recipe_guard.train.feeds import Loading, Position, UsedCuts

_SHARDS_TO_SAMPLE = 10


class SharFeed:
    def __init__(self, data: DataDir, loading: Loading, buffer_size: int) -> None:
        self._index, self._folder = Index.load(data), data.shar
        self._loading, self._buffer_size = loading, buffer_size
        self.seconds, self.readers = self._index.seconds, loading.ranks.world_size * max(loading.workers, 1)
        self._loader: SharLoader | None = None
        self._augmentation: Augmentation | None = None

    def select(self, cut_filter: CutFilter) -> UsedCuts:
        shards = [entry.shard(self._folder) for entry in self._index.shards]
        entries = {shard.cuts: entry for shard, entry in zip(shards, self._index.shards, strict=True)}
        token_counts = array("i")

        def choose(shard: Shard, cuts: list[Json]) -> list[bool]:
            entry, counts = entries[shard.cuts], list[int | None]()
            if file_digest(shard.cuts) != entry.version and read_manifest(shard.cuts)[1]:  # not merely damaged
                raise RecipeError(f"{shard.cuts} has changed. Run `recipe-guard prepare --shar true` again.")
            ours = set(range(entry.count)).difference(entry.skipped)
            for index, cut in enumerate(cuts):
                facts = _name_of(cut), cut["duration"], text_of(cut), partial(source_of, cut), audio_hash_of(cut)
                counts.append(cut_filter.count_tokens(*facts) if index in ours else None)
            token_counts.extend(count or 0 for count in counts)
            return [count is not None for count in counts]

        self._catalog = catalog = Catalog(shards, choose, _name_of)
        cut_filter.leave_out(*catalog.lost, *catalog.unlisted, *self._nameless(catalog), *self._index.unwritten)
        rows = np.flatnonzero(catalog.usable)
        columns = array("q", rows), array("d", catalog.seconds[rows]), array("i", np.asarray(token_counts)[rows])
        return UsedCuts(*columns, lambda row: text_of(catalog.listed(row)))

    def _nameless(self, catalog: Catalog) -> Iterator[Fault]:
        """The cuts of shards whose files all break off. Only the index knows that there were any."""
        entries = self._index.shards
        usual_seconds = self.seconds / sum(entry.count - len(entry.skipped) for entry in entries)
        for entry, shard, known in zip(entries, catalog.shards, catalog.known_counts, strict=True):
            if known < entry.count and not read_manifest(shard.cuts)[1]:
                damage = Damage(f"{shard.cuts} and its tar both break off")
                for index in sorted(set(range(known, entry.count)).difference(entry.skipped)):
                    yield Fault(f"{shard.cuts}:{index + 1}", damage.code, damage.detail, usual_seconds)

    def fingerprint(self) -> str:
        return digest(self._catalog.fingerprint, self._buffer_size)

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
        ranks = self._loading.ranks.world_size
        plan = Plan(self._catalog, self._catalog.usable, self._batching(buckets), 1, ranks, self.readers // ranks)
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
        return None if self._loader is None else self._loader.state_dict()

    def _batching(self, buckets: Buckets) -> Batching:
        return Batching(buckets, self._buffer_size, self._loading.seed)

    def _collate(self, cuts: list[Any], number: int) -> Batch:
        named = [_named(cut) for cut in cuts]
        augment = self._augmentation and self._augmentation.seeded_for(number, [cut.id for cut in named])
        return load_batch(named, augment, self._loading.guarded, features_from_shard)


def _name_of(cut: Json) -> str:
    """As in the ledger, which goes by supervisions."""
    supervisions = cut.get("supervisions") or []
    return str(supervisions[0]["id"] if len(supervisions) == 1 else cut["id"])


def _named(cut: Any) -> NamedCut:
    own = cut.supervisions[0] if len(cut.supervisions) == 1 else cut
    return NamedCut(own.id, cut.duration, (own.custom or {}).get("source", cut.shard_origin), lambda: cut)
