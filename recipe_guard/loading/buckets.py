"""Grouping cuts of like duration into batches, with lhotse's bucketing sampler."""

import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from lhotse.cut import PaddingCut
from lhotse.dataset.sampling.dynamic_bucketing import DynamicBucketingSampler, FixedBucketBatchSizeConstraint
from numpy.typing import ArrayLike, NDArray

from recipe_guard.common.feasibility import LONG_SECONDS
from recipe_guard.common.features import SAMPLE_RATE

_FEWEST_BATCHES_PER_BUCKET = 5  # each bucket ends an epoch with a batch that is not full
_LONG_BESIDE_THE_MEDIAN = 2.5
_LONG_BUCKET_RATIO = 1.5  # of the longest cut to the shortest


@dataclass(frozen=True)
class Buckets:
    """Bucket i holds cuts of up to `bounds[i]` seconds, `sizes[i]` to a batch. So the worst batch is known."""

    bounds: tuple[float, ...]
    sizes: tuple[int, ...]

    @classmethod
    def for_corpus(cls, seconds: Sequence[float], max_duration: float, most: int, readers: int = 1) -> "Buckets":
        """Buckets of equal hours, as many as each reader can fill, with `max_duration` padded seconds a batch."""
        ordered = np.sort(np.asarray(seconds, dtype=float))
        filled = np.cumsum(ordered)
        count = int(np.clip(filled[-1] / (readers * max_duration * _FEWEST_BATCHES_PER_BUCKET), 1, most))
        ends = np.searchsorted(filled, filled[-1] * np.arange(1, count) / count)
        bounds = np.unique([*ordered[ends], ordered[-1]]).tolist()
        return cls(tuple(bounds), tuple(max(1, int(max_duration / bound)) for bound in bounds))

    @classmethod
    def with_long_cuts_apart(
        cls, seconds: Sequence[float], max_duration: float, most: int, readers: int = 1
    ) -> "Buckets":
        """Long cuts are too few to fill buckets of equal hours, and would be padded together with short ones."""
        every = np.asarray(seconds, dtype=float)
        usual = max(LONG_SECONDS, _LONG_BESIDE_THE_MEDIAN * float(np.median(every)))
        buckets, long = (
            cls.for_corpus(every[every <= usual].tolist(), max_duration, most, readers),
            every[every > usual],
        )
        band = np.floor(np.log(long / usual) / np.log(_LONG_BUCKET_RATIO))
        bounds = [float(long[band == each].max()) for each in np.unique(band)]
        sizes = [max(1, int(max_duration / bound)) for bound in bounds]
        return cls((*buckets.bounds, *bounds), (*buckets.sizes, *sizes))

    def bucket_of(self, seconds: ArrayLike) -> NDArray[np.intp]:
        return np.searchsorted(self.bounds, np.asarray(seconds))

    def count_batches(self, seconds: ArrayLike) -> int:
        """In any order: only the last batch of a bucket is not full."""
        return int(np.ceil(np.bincount(self.bucket_of(seconds), minlength=len(self.sizes)) / self.sizes).sum())

    def batches(self, rows: Sequence[int], seconds: Sequence[float], seed: str) -> list[list[int]]:
        """Every row once, in an order that depends on `seed` alone. `seconds` is indexed by row."""
        generator, order = random.Random(seed), list(rows)
        generator.shuffle(order)
        # The sampler reads only durations, so it gets weightless stand-ins. It plans for one rank, because
        # for several it would pad the last batches with duplicates.
        cuts = (PaddingCut(str(row), seconds[row], SAMPLE_RATE, feat_value=0.0) for row in order)
        constraint = FixedBucketBatchSizeConstraint(list(self.bounds), list(self.sizes))
        sampler = DynamicBucketingSampler(
            cuts,
            constraint=constraint,
            duration_bins=list(self.bounds),
            buffer_size=max(2 * sum(self.sizes), 1000),
            world_size=1,
            rank=0,
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            batches = [[int(cut.id) for cut in batch] for batch in sampler]
        generator.shuffle(batches)
        return batches


def worst_batches(buckets: Buckets, seconds: Sequence[float], token_counts: Sequence[int]) -> list[tuple[int, int]]:
    """For each bucket: how many cuts a batch can have, and the position of the one with the most tokens.

    That many copies of that transcript, at the bucket's longest, exceed any real batch of the bucket in padded
    frames, squared length, cuts and tokens at once. An empty bucket gives (0, 0).
    """
    bucket_of, counts = buckets.bucket_of(seconds), np.asarray(token_counts)
    members = [np.flatnonzero(bucket_of == bucket) for bucket in range(len(buckets.bounds))]
    return [
        (min(size, len(rows)), int(rows[counts[rows].argmax()])) if len(rows) else (0, 0)
        for size, rows in zip(buckets.sizes, members, strict=True)
    ]


def longest_first(rows: Sequence[int], seconds: Sequence[float], batch_seconds: float) -> Iterator[list[int]]:
    """Batches of up to so many padded seconds, for a single pass in which the order does not matter."""
    ordered, start = sorted(rows, key=lambda row: -seconds[row]), 0
    while start < len(ordered):
        size = max(1, int(batch_seconds / max(seconds[ordered[start]], 0.1)))
        yield ordered[start : start + size]
        start += size
