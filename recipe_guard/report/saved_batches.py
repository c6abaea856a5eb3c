"""The batches that the guards saved, with the features of their guilty utterances."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipe_guard.common.errors import first_line
from recipe_guard.report import media
from recipe_guard.report.events import Events

MOST_BATCHES = 100
_MOST_FINDINGS = 3  # of one batch


@dataclass(frozen=True)
class SavedFinding:
    id: str  # empty if the model is to blame
    code: str
    detail: str
    source: str
    texts: list[str] = field(default_factory=list)  # one, unless that is the fault
    frames: int = 0
    non_finite_frames: int = 0
    spectrogram: str | None = None  # a data URL


@dataclass
class SavedBatch:
    path: Path
    step: int | None
    split: str
    utterances: int = 0
    findings: list[SavedFinding] = field(default_factory=list)
    further_findings: int = 0
    failure: str = ""  # to open


def find_batches(exp_dir: Path) -> list[Path]:
    """Earliest first: the first fault is often the cause of the rest."""

    def step(path: Path) -> int:
        return int(match[1]) if (match := re.search(r"-step([0-9]+)-", path.name)) else 0

    return sorted(exp_dir.glob("guard/batches/batch-*.pt"), key=lambda path: (step(path), path))


def read_batches(paths: list[Path], events: Events, room: media.Room) -> Iterator[SavedBatch]:
    for path in paths[:MOST_BATCHES]:
        from recipe_guard.guards.saved_batch import load_batch  # torch takes seconds, and most runs save no batch

        event = events.by_batch.get(path.name, {})
        saved = SavedBatch(path, event.get("step"), event.get("split", "train"))
        try:
            batch = load_batch(path)
            findings = batch.get("findings", [])
            saved.utterances, saved.further_findings = len(batch["cut_ids"]), max(len(findings) - _MOST_FINDINGS, 0)
            saved.findings = [_illustrated(finding, batch, room) for finding in findings[:_MOST_FINDINGS]]
        except Exception as error:  # a batch is saved because it is malformed, and that in any way
            saved.failure = first_line(error)
        yield saved


def _illustrated(finding: dict[str, Any], batch: dict[str, Any], room: media.Room) -> SavedFinding:
    from recipe_guard.common import batch as batches

    name, code, detail, source = (str(finding.get(key, "")) for key in ("id", "code", "detail", "source"))
    if name not in batch["cut_ids"]:  # the model is to blame, or the features did not load
        return SavedFinding(name, code, detail, source)
    row = batch["cut_ids"].index(name)
    spans = zip(batches.owners(batch), batches.ends(batch), batch["supervisions"]["text"], strict=False)
    own = [(end, str(text)) for owner, end, text in spans if owner == row]
    texts, features = [text for _, text in own], batch["inputs"][row].float().numpy()
    features = features[: max([0, *(end for end, _ in own)]) or None]
    if features.ndim != 2 or not features.size:
        return SavedFinding(name, code, detail, source, texts)
    picture = room.admit(lambda: media.spectrogram(features))
    return SavedFinding(
        name, code, detail, source, texts, len(features), int(media.non_finite(features).sum()), picture
    )
