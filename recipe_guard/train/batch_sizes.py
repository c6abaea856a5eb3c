"""The OOM scan: before the first step, try the worst batch of each bucket, or find how large it can be."""

import logging
from pathlib import Path

import torch

from recipe_guard.common.batch import Batch
from recipe_guard.common.features import NUM_MEL_BINS, num_frames
from recipe_guard.common.history import History, Scanned
from recipe_guard.guards.guard import Guard
from recipe_guard.guards.memory import largest_that_fits
from recipe_guard.loading.buckets import Buckets, worst_batches
from recipe_guard.runtime.ranks import Ranks
from recipe_guard.train.corpus import Split

log = logging.getLogger(__name__)


class MemoryScan:
    def __init__(self, guard: Guard, ranks: Ranks, train: Split, headroom_bytes: int, exp_dir: Path) -> None:
        self._guard, self._ranks, self._train, self._headroom_bytes = guard, ranks, train, headroom_bytes
        self._history = History(exp_dir) if ranks.rank == 0 else None

    def shrink_to_fit(self, buckets: Buckets) -> Buckets:
        """The largest sizes, up to those given, that leave the headroom free on every rank."""
        worst = self._worst(buckets)
        sizes = [self._largest(*batch) for batch in worst]
        agreed = [min(by_rank) for by_rank in zip(*self._ranks.gather(sizes), strict=True)]
        self._record(worst, agreed, chosen=True)
        log.info(f"OOM scan: batch sizes {_describe(buckets.bounds, agreed)}.")
        return Buckets(buckets.bounds, tuple(agreed))

    def check(self, buckets: Buckets) -> None:
        """Batches that do not fit will be run in pieces, which works but wastes time."""
        worst = self._worst(buckets)
        too_big = {batch: self._largest(*batch) for batch in worst if not self._guard.scan([_batch(*batch)])}
        self._record(worst, [too_big.get(batch, batch[0]) for batch in worst], chosen=False)
        if not too_big:
            log.info(f"OOM scan: the worst batch of each of the {len(buckets.bounds)} buckets fits.")
            return
        fitting = min(size * seconds for (_, seconds, _), size in too_big.items())
        log.warning(
            f"OOM scan: batches of {len(too_big)} of the {len(buckets.bounds)} buckets do not fit in memory, and "
            f"will be split. --max-duration {max(int(fitting), 1)} would fit; --max-duration auto is better still."
        )

    def _record(self, worst: list[tuple[int, float, str]], fitting: list[int], chosen: bool) -> None:
        if self._history:
            pairs = zip(worst, fitting, strict=True)
            self._history.scanned((Scanned(seconds, count, size) for (count, seconds, _), size in pairs), chosen)

    def _worst(self, buckets: Buckets) -> list[tuple[int, float, str]]:
        train = self._train
        worst = worst_batches(buckets, train.seconds, train.token_counts)
        return [
            (max(count, 1), bound, train.table.texts[train.rows[position]] or "")
            for bound, (count, position) in zip(buckets.bounds, worst, strict=True)
        ]

    def _largest(self, most: int, seconds: float, text: str) -> int:
        def fits(count: int) -> bool:
            return self._guard.fits(_batch(count, seconds, text), self._headroom_bytes)

        return max(largest_that_fits(fits, most), 1)  # an utterance that does not fit alone is rejected later


def _batch(count: int, seconds: float, text: str) -> Batch:
    frames = num_frames(seconds)
    features = torch.randn(1, frames, NUM_MEL_BINS, generator=torch.Generator().manual_seed(0))
    supervisions = {"text": [text] * count, "num_frames": torch.full((count,), frames, dtype=torch.int32)}
    return {"inputs": features.expand(count, -1, -1), "supervisions": supervisions}


def _describe(bounds: tuple[float, ...], sizes: list[int]) -> str:
    return ", ".join(f"{size} x {bound:.1f} s" for bound, size in zip(bounds, sizes, strict=True))
