"""An epoch from Shar shards, at two sizes of corpus."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from benchmarks.measure import call

CUTS, SHARD_SIZE = 4_000, 1_000  # the smaller corpus still fills the shuffle buffer twice over
MAX_DURATION, NUM_BUCKETS, BUFFER_SIZE = 200, 10, 2_000


def _write(folder: str, count: str) -> None:
    """Cuts of 1 to 7 s, with lilcom features, by lhotse's own writer."""
    from lhotse import Features, MonoCut, SupervisionSegment
    from lhotse.features.io import MemoryRawWriter
    from lhotse.shar import SharWriter

    generator = np.random.default_rng(0)
    noise = generator.normal(-8, 2, (700, 80)).astype(np.float32)
    Path(folder).mkdir()
    with SharWriter(folder, {"features": "lilcom"}, SHARD_SIZE) as writer:
        for number, frames in enumerate(generator.integers(100, 700, int(count)).tolist()):
            name, seconds, stored = f"utterance-{number:08d}", frames / 100, MemoryRawWriter().write("", noise[:frames])
            features = Features("kaldi-fbank", frames, 80, 0.01, 16000, 0, seconds, "memory_raw", "", stored)
            supervision = SupervisionSegment(name, name, 0, seconds, text="WORD " * (frames // 30))
            writer.write(MonoCut(name, 0, seconds, 0, [supervision], features))


class _LoadFeatures:
    def __getitem__(self, cuts: Any) -> list[np.ndarray]:
        return [cut.load_features() for cut in cuts]


def _ours(folder: str) -> Iterable[list[np.ndarray]]:
    from recipe_guard import shar_loader

    return shar_loader(
        folder, _LoadFeatures(), max_duration=MAX_DURATION, num_buckets=NUM_BUCKETS, buffer_size=BUFFER_SIZE
    )


def _sampled(folder: str) -> Iterable[list[np.ndarray]]:
    """lhotse's own way to the same batches."""
    from lhotse import CutSet
    from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper

    cuts = CutSet.from_shar(in_dir=folder, shuffle_shards=True)
    bins = np.linspace(1, 7, NUM_BUCKETS + 1)[1:-1].tolist()  # given, to spare it a pass to estimate them
    options = {"max_duration": MAX_DURATION, "duration_bins": bins, "buffer_size": BUFFER_SIZE}
    return IterableDatasetWrapper(_LoadFeatures(), DynamicBucketingSampler(cuts, shuffle=True, **options))


def _time_an_epoch(reader: str, folder: str) -> None:
    """In CPU time, from before the shards are checked, in one process that has finished importing."""
    import recipe_guard.loading.shar_loader  # noqa: F401

    cuts, times = 0, [time.process_time()]
    for batch in globals()[reader](folder):
        cuts += len(batch)
        times.append(time.process_time())
    tenths = [1000 * float(part.mean()) for part in np.array_split(np.diff(times), 10)]
    seconds = times[-1] - times[0]
    print(orjson.dumps([cuts, cuts / seconds, 1000 * seconds / (len(times) - 1), tenths[1], tenths[-2]]).decode())


def _race(folder: str) -> None:
    """Ours and bare iteration, which neither checks, shuffles nor batches, by turns: so both meet the same noise."""
    from lhotse import CutSet

    import recipe_guard.loading.shar_loader  # noqa: F401

    bare_cuts, bare, began = iter(CutSet.from_shar(in_dir=folder)), 0.0, time.process_time()
    for batch in _ours(folder):
        bare -= time.process_time()
        for _ in batch:
            next(bare_cuts).load_features()
        bare += time.process_time()
    assert next(bare_cuts, None) is None
    print(bare / (time.process_time() - began - bare))


def streaming(folder: Path) -> Iterator[str]:
    for count in (CUTS, 10 * CUTS):
        call(_write, shar := folder / str(count), count)
        yield f"{count:,} cuts: ours has {float(call(_race, shar).output):.2f} of the rate of bare lhotse iteration"
        for name, reader in {"ours": _ours, "lhotse's bucketing sampler": _sampled}.items():
            cost = call(_time_an_epoch, reader.__name__, shar)
            cuts, rate, per_batch, early, late = orjson.loads(cost.output)
            assert cuts == count
            # The first tenth also fills the buffer, and in the small corpus the whole second half empties it.
            drift = f" ({early:.1f} in the second tenth of the epoch, {late:.1f} in the ninth)" * (count > CUTS)
            speed = f"{rate:,.0f} cuts/s, {per_batch:.1f} ms a batch{drift}"
            yield f"{count:,} cuts, {name}: {speed}, {cost.peak_mb:,.0f} MB"
