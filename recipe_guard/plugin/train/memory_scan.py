"""The OOM scan for an icefall script, which names a `--max-duration` that fits."""

import logging
from collections.abc import Iterator, Sequence

import torch

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.common.features import FRAME_SECONDS
from recipe_guard.common.history import Scanned
from recipe_guard.guards import memory
from recipe_guard.guards.examiner import Examiner
from recipe_guard.plugin.train.loaders import ScriptDataset
from recipe_guard.plugin.train.sampler_dry_run import Rehearsal
from recipe_guard.runtime.devices import device_of
from recipe_guard.runtime.random_streams import same_random_streams

log = logging.getLogger(__name__)


def scan_memory(
    examiner: Examiner,
    optimizer: torch.optim.Optimizer,
    rehearsals: Sequence[Rehearsal],
    headroom_bytes: int,
    max_duration: float,
) -> list[Scanned]:
    """Changes nothing in the model. Batches that do not fit will be run in pieces."""

    def scanned(batch: Batch) -> Scanned:
        def fits(count: int) -> bool:
            return memory.fits(examiner.passes, optimizer, batches.select(batch, range(count)), headroom_bytes)

        count = batches.size(batch)
        fitting = count if examiner.scan(optimizer, [batch]) else memory.largest_that_fits(fits, count)
        return Scanned(batch["inputs"].size(1) * FRAME_SECONDS, count, fitting)

    with same_random_streams(device_of(examiner.passes.model)):
        results = [scanned(batch) for batch in _worst_batches(examiner, rehearsals)]
    if too_big := [result for result in results if result.fitting != result.utterances]:
        # lhotse's batches can overshoot max_duration, and would overshoot a smaller one by the same share.
        seconds = min((each.fitting or 1) * min(each.seconds, max_duration / each.utterances) for each in too_big)
        log.warning(
            "OOM scan: the largest batches of an epoch do not fit in memory. They will be split, which wastes time. "
            f"--max-duration {max(int(seconds), 1)} would fit."
        )
    elif results:
        log.info("OOM scan: the largest batches of an epoch fit in memory.")
    return results


def _worst_batches(examiner: Examiner, rehearsals: Sequence[Rehearsal]) -> Iterator[Batch]:
    for rehearsal in rehearsals:
        for cuts in rehearsal.worst:
            if sound := examiner.screened(ScriptDataset(rehearsal.dataset)[cuts])[0]:
                yield sound
