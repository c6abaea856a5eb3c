"""The worst batch of each bucket, for the OOM scan."""

import logging
from dataclasses import replace
from functools import partial

import torch

from recipe_guard.common.batch import Batch
from recipe_guard.common.features import NUM_MEL_BINS, num_frames
from recipe_guard.common.history import Scanned
from recipe_guard.guards.oom_scan import OomScan, WorstBatch
from recipe_guard.loading.buckets import Buckets, worst_batches
from recipe_guard.runtime.ranks import Ranks
from recipe_guard.train.feeds import UsedCuts

log = logging.getLogger(__name__)


def worst_of_each_bucket(buckets: Buckets, cuts: UsedCuts) -> list[WorstBatch]:
    worst = worst_batches(buckets, cuts.seconds, cuts.token_counts)
    return [
        WorstBatch(max(count, 1), bound, partial(_batch, bound, cuts.text_of(cuts.rows[position]) or ""))
        for bound, (count, position) in zip(buckets.bounds, worst, strict=True)
    ]


def largest_on_every_rank(scan: OomScan, worst: list[WorstBatch], spare_bytes: int, ranks: Ranks) -> list[Scanned]:
    own = [scan.largest(batch, spare_bytes) for batch in worst]
    # An utterance that does not fit alone is rejected later.
    sizes = [min(result.fitting or 1 for result in by_rank) for by_rank in zip(*ranks.gather(own), strict=True)]
    agreed = [replace(result, fitting=size) for result, size in zip(own, sizes, strict=True)]
    log.info(f"OOM scan: batch sizes {', '.join(f'{each.fitting} x {each.seconds:.1f} s' for each in agreed)}.")
    return agreed


def _batch(seconds: float, text: str, count: int) -> Batch:
    frames = num_frames(seconds)
    features = torch.randn(1, frames, NUM_MEL_BINS, generator=torch.Generator().manual_seed(0))
    supervisions = {"text": [text] * count, "num_frames": torch.full((count,), frames, dtype=torch.int32)}
    return {"inputs": features.expand(count, -1, -1), "supervisions": supervisions}
