"""Who reads which cuts in an epoch, and in which batches.

It all follows from the durations and a seed. So every rank knows how many batches the others have without asking
them, and a resumed run finds its place without reading what came before.
"""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recipe_guard.data.shar.catalog import Catalog, Rows
from recipe_guard.loading.buckets import Buckets

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Batching:
    buckets: Buckets
    buffer_size: int  # cuts, for each reader
    seed: int
    shuffle: bool = True


class Plan:
    """The shuffled shards, laid end to end, are cut into equal shares, one for each worker of each rank.

    A share may begin inside a shard, so uneven or too few shards leave no reader idle.
    """

    def __init__(
        self, catalog: Catalog, wanted: Mask, batching: Batching, epoch: int, ranks: int, workers: int
    ) -> None:
        self._seconds, self._batching, self._ranks, self._workers = catalog.seconds, batching, ranks, workers
        self._seed = f"{batching.seed}-{epoch}"
        spans = list(itertools.pairwise(catalog.starts))
        if batching.shuffle:
            random.Random(self._seed).shuffle(spans)
        rows = np.concatenate([start + np.flatnonzero(wanted[start:end]) for start, end in spans])
        self._shares = np.array_split(rows, ranks * workers)
        counts = [batching.buckets.count_batches(self._seconds[share]) for share in self._shares]
        self._batch_counts = np.reshape(counts, (ranks, workers))
        self.steps = int(self._batch_counts.sum(axis=1).max())  # of the rank that has the most

    def share(self, rank: int, worker: int) -> Rows:
        """In the order in which they are read."""
        return self._shares[rank * self._workers + worker]

    def turns(self, rank: int) -> Rows:
        """The worker of each of the rank's steps. As in a DataLoader, they take turns while they have batches."""
        counts = self._batch_counts[rank]
        return np.nonzero(np.arange(counts.max())[:, None] < counts)[1]

    def batches(self, rank: int, worker: int) -> Iterator[list[int]]:
        """Places in the share: they pass through the shuffle buffer, and wait in their bucket until it is full."""
        batching, generator = self._batching, random.Random(f"{self._seed}-{rank}-{worker}")
        bucket_of = batching.buckets.bucket_of(self._seconds[self.share(rank, worker)])
        filling: dict[int, list[int]] = {}

        def fill(places: Iterable[int]) -> Iterator[list[int]]:
            for place in places:
                bucket = int(bucket_of[place])
                filling.setdefault(bucket, []).append(place)
                if len(filling[bucket]) == batching.buckets.sizes[bucket]:
                    yield filling.pop(bucket)

        if not batching.shuffle:
            yield from fill(range(len(bucket_of)))
            yield from filling.values()
            return
        # Not lhotse's `streaming_shuffle`, which leaves a third of a share that fits its buffer where it was.
        buffer = list(range(min(batching.buffer_size, len(bucket_of))))
        yield from fill(_displaced(buffer, range(len(buffer), len(bucket_of)), generator))
        generator.shuffle(buffer)
        last = [*fill(buffer), *filling.values()]
        generator.shuffle(last)  # or every epoch would end on a run of half-empty batches
        yield from last

    def count_before(self, step: int, rank: int, worker: int) -> int:
        """How many batches the worker has given by then."""
        return int(np.count_nonzero(self.turns(rank)[:step] == worker))

    def rows_before(self, step: int) -> Iterator[Rows]:
        """Of each batch that any rank has had by then."""
        for rank, worker in itertools.product(range(self._ranks), range(self._workers)):
            batches = itertools.islice(self.batches(rank, worker), self.count_before(step, rank, worker))
            yield from (self.share(rank, worker)[batch] for batch in batches)


def _displaced(buffer: list[int], arrivals: Iterable[int], generator: random.Random) -> Iterator[int]:
    """Each arrival takes a random slot of the buffer, and pushes out what was there."""
    for arrival in arrivals:
        slot = generator.randrange(len(buffer))
        yield buffer[slot]
        buffer[slot] = arrival
