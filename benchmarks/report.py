"""The report's size and time for a million utterances, with the demo's tokenizer and audio."""

import random
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.measure import command
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import Json, read_jsonl, write_jsonl
from recipe_guard.common.history import History
from recipe_guard.corpora import demo
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import Row, write_ledger
from recipe_guard.guards.event_log import EventLog

UTTERANCES, SAVED_BATCHES, LOSSES = 1_000_000, 200, 20_000
_CAUSES = ("audio_missing", "segment_overrun", "empty_transcript", "too_long")


def _multiply_train(data: DataDir) -> None:
    """One in 25 is rejected."""
    cuts, generator = list(read_jsonl(data.cuts("train"))), random.Random(0)

    def cut(number: int) -> Json:
        return cuts[number % len(cuts)] | {"id": f"u{number:07d}"}

    def row(number: int) -> Row:
        verdict = () if number % 25 else ("rejected", "import", generator.choice(_CAUSES), "is at fault. Fix it.")
        return Row(f"u{number:07d}", generator.lognormvariate(1.5, 0.6), f"train/segments:{number + 1}", *verdict)

    write_ledger(data.ledger("train"), map(row, range(UTTERANCES)))
    write_jsonl(data.cuts("train"), map(cut, range(UTTERANCES)))


def _record_training(exp_dir: Path) -> None:
    history, record = History(exp_dir), EventLog(exp_dir / "guard", 0, max_saved_bytes=1 << 30)
    history.started(1)
    for number in range(1, LOSSES + 1):
        history.losses("train", 100 * number, {"loss": number**-0.3})
    history.ended(None)
    for number in range(1, SAVED_BATCHES + 1):
        name, record.totals.counts.steps = f"u{UTTERANCES - number:07d}", 1000 * number  # the last that a search meets
        supervisions = {"text": ["GO"], "num_frames": torch.tensor([1500])}
        batch = {"inputs": torch.randn(1, 1500, 80), "supervisions": supervisions, "cut_ids": [name]}
        record.write_faults("train", [Fault(name, "non_finite_loss", "has no finite loss.", 15.0)], "rejected", batch)


def million_utterances(folder: Path) -> Iterator[str]:
    data, exp_dir = DataDir(folder / "data"), folder / "exp"
    demo.prepare(folder / "demo")
    command("import", "--train", folder / "demo/train", "--dev", folder / "demo/dev", "--data-dir", data.root)
    for stage in ("fbank", "bpe", "limits"):
        command(stage, "--data-dir", data.root)
    _multiply_train(data)
    _record_training(exp_dir)
    cost = command("report", "--data-dir", data.root, "--exp-dir", exp_dir)
    megabytes = (exp_dir / "report.html").stat().st_size / 1e6
    yield f"{UTTERANCES:,} utterances, {SAVED_BATCHES} saved batches: a page of {megabytes:.1f} MB in {cost}"
