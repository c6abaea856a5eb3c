"""A run in a screenful of text."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson

from recipe_guard.console import plural, some
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import Tally, read_ledger
from recipe_guard.decode.scoring import headline
from recipe_guard.files import Json, numbered_lines, read_json


def summarize(data: DataDir, exp_dir: Path) -> Iterator[str]:
    tallies = [Tally(split, read_ledger(data.ledger(split))) for split in data.splits()]
    yield f"\nData ({data.root}/ledger)"
    for tally in tallies:
        yield from (f"  {line}" for line in (*tally.causes(), tally.totals()))

    yield f"\nTraining ({exp_dir}/guard)"
    by_kind = defaultdict(list)
    for event in _events(exp_dir):
        by_kind[event["code"], event["action"]].append(event)
    for (code, action), events in by_kind.items():
        ids = list(dict.fromkeys(name for event in events for name in event["ids"]))
        what = f"{plural(len(ids), 'utterance')}: {some(ids)}" if ids else events[-1]["detail"]
        yield f"  {code}, {action}: {what}" + (f" ({len(events)} times)" if len(events) > 1 and not ids else "")
    if not by_kind:
        yield "  The guards recorded no event."

    yield f"\nResults ({exp_dir}/decode)"
    scores = sorted(exp_dir.glob("decode/*/*/score.json"))
    for path in scores:
        result = read_json(path)
        weights = " to ".join(dict.fromkeys([result["checkpoints"][0], result["checkpoints"][-1]]))
        yield f"  {path.parent.parent.name}, {path.parent.name}: {headline(result)} ({weights})"
    if not scores:
        yield "  Nothing has been decoded."


def _events(exp_dir: Path) -> Iterator[Json]:
    for path in sorted(exp_dir.glob("guard/events*.jsonl")):
        for _, line in numbered_lines(path):
            with suppress(orjson.JSONDecodeError):  # a line that a full disk cut short
                yield orjson.loads(line)
