"""Chosen cuts of the training set in batches, from the stored features or from the user's own Shar shards."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from recipe_guard.common.batch import Batch
from recipe_guard.common.files import Json
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.shar.shards import Damage
from recipe_guard.data.sources.shar import Origin, is_as_in_its_shard
from recipe_guard.loading.buckets import longest_first
from recipe_guard.loading.loader import NamedCut, features_from_shard, load_batch, load_batches


def read_batches(table: CutTable, rows: Sequence[int], batch_seconds: float, workers: int) -> Iterator[Batch]:
    """In no set order. A cut that cannot be read is in its batch's `faults`."""
    stored: list[int] = []
    by_shard: dict[str, dict[int, Origin]] = defaultdict(dict)
    for row in rows:
        if origin := _origin_if_unstored(table.cut(row)):
            by_shard[origin.cuts][row] = origin
        else:
            stored.append(row)
    yield from filter(
        None,
        load_batches(table, list(longest_first(stored, table.seconds, batch_seconds)), None, workers, guarded=True),
    )
    for origins in by_shard.values():
        yield from _read_shard(table, origins, batch_seconds)


def _origin_if_unstored(cut: Json) -> Origin | None:
    is_stored = (cut.get("features") or {}).get("storage_path")
    return Origin.of(cut) if not is_stored and is_as_in_its_shard(cut) else None


def _read_shard(table: CutTable, origins: dict[int, Origin], batch_seconds: float) -> Iterator[Batch]:
    rows = sorted(origins, key=lambda row: origins[row].index)
    first = origins[rows[0]]
    cuts = dict(zip(rows, first.shard.read(origins[row].index for row in rows), strict=True))
    readable = [row for row in rows if not isinstance(cuts[row], Damage)]
    for batch in longest_first(readable, table.seconds, batch_seconds):
        named = [NamedCut(table.ids[row], table.seconds[row], "", partial(cuts.get, row)) for row in batch]
        yield load_batch(named, None, guarded=True, features_of=features_from_shard)
