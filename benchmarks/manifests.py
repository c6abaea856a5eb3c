"""Work over large manifests."""

import random
import string
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import call, command
from recipe_guard.common.features import FEATURE_SETTINGS
from recipe_guard.common.files import Json, write_jsonl
from recipe_guard.data.text.vocabulary import train_tokenizer

MAX_DURATION, NUM_BUCKETS = 600, 30


def _write(folder: Path, count: int) -> tuple[Path, Path]:
    """Cuts of 2 to 16 s with three words a second, as in LibriSpeech, and a tokenizer of 500 pieces."""
    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_uppercase, k=generator.randint(2, 7))) for _ in range(2000)]

    def cut(number: int) -> Json:
        name, frames = f"utterance-{number:08d}", generator.randint(200, 1600)
        span = {"start": 0.0, "duration": frames / 100}
        text = " ".join(generator.choices(words, k=frames * 3 // 100))
        storage = {"storage_type": "lilcom_chunky", "storage_path": "feats.lca", "storage_key": f"{number},40000"}
        audio = {"sources": [{"type": "file", "channels": [0], "source": f"{name}.flac"}], "sampling_rate": 16000}
        return {"id": name, **span, "channel": 0, "type": "MonoCut"} | {
            "supervisions": [{"id": name, "recording_id": name, **span, "channel": 0, "text": text}],
            "features": FEATURE_SETTINGS | span | storage | {"num_frames": frames, "recording_id": name, "channels": 0},
            "recording": {"id": name, **audio, "num_samples": frames * 160, "duration": frames / 100},
        }

    write_jsonl(cuts := folder / f"{count}.jsonl.gz", map(cut, range(count)))
    (bpe := folder / "bpe.model").write_bytes(train_tokenizer(Counter(words), 500).model)
    return cuts, bpe


def _validate(cuts: str) -> None:
    import lhotse

    began = time.perf_counter()
    lhotse.validate(lhotse.CutSet.from_file(cuts))
    print(time.perf_counter() - began)


def check(folder: Path) -> Iterator[str]:
    cuts, bpe = _write(folder, 200_000)
    ours, theirs = command("check", cuts, "--bpe-model", bpe), float(call(_validate, cuts).output)
    yield f"200,000 cuts: ours {ours}; lhotse.validate {theirs:.1f} s, not counting its import"
    cuts, bpe = _write(folder, 2_000_000)
    yield f"2,000,000 cuts: ours {command('check', cuts, '--bpe-model', bpe)}"


def worst_batches(folder: Path) -> Iterator[str]:
    from lhotse import CutSet
    from lhotse.dataset import DynamicBucketingSampler, find_pessimistic_batches

    from recipe_guard.data.cut_table import CutTable
    from recipe_guard.loading import buckets
    from recipe_guard.models.tokenizer import Tokenizer

    cuts, bpe = _write(folder, 200_000)
    began = time.perf_counter()
    table = CutTable.read(cuts)
    counts = [len(tokens) for tokens in table.tokens(Tokenizer.load(bpe))]
    buckets.worst_batches(buckets.Buckets.for_corpus(table.seconds, MAX_DURATION, NUM_BUCKETS), table.seconds, counts)
    ours = time.perf_counter() - began
    del table

    began = time.perf_counter()
    sampler = DynamicBucketingSampler(CutSet.from_file(cuts), max_duration=MAX_DURATION, num_buckets=NUM_BUCKETS)
    find_pessimistic_batches(sampler)
    theirs = time.perf_counter() - began
    yield f"200,000 cuts, from the file: ours {ours:.1f} s; lhotse {theirs:.1f} s; {theirs / ours:.1f} times as fast"
