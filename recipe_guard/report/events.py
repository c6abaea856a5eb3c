"""What the training guards did, from every rank's event log."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from recipe_guard.common.files import FORMAT_VERSION, Json, check_format_version, numbered_lines
from recipe_guard.report.damage import DamagedFiles

_EXAMPLES = 10


@dataclass
class Kind:
    """The events that share a code and an action."""

    code: str
    action: str
    ids: dict[str, None] = field(default_factory=dict)  # a set, in order
    examples: dict[str, int] = field(default_factory=dict)  # the step of each detail
    steps: set[int] = field(default_factory=set)
    times: int = 0
    last_detail: str = ""


@dataclass
class Events:
    kinds: dict[tuple[str, str], Kind] = field(default_factory=dict)
    left_out: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # ids, by split
    by_batch: dict[str, Json] = field(default_factory=dict)  # the `step` and `split` of each saved file
    last_stop: str = ""  # the reason, if a rank's log ends in a stop
    stopped_at: float = 0.0  # when that log was last written

    def add(self, row: Json) -> None:
        code, action, detail = str(row["code"]), str(row["action"]), str(row["detail"])
        ids, step, split = list(map(str, row["ids"])), int(row["step"]), str(row.get("split") or "train")
        kind = self.kinds.get((code, action)) or self.kinds.setdefault((code, action), Kind(code, action))
        kind.ids |= dict.fromkeys(ids)
        kind.steps.add(step)
        kind.times, kind.last_detail = kind.times + 1, detail
        if len(kind.examples) < _EXAMPLES:
            kind.examples.setdefault(detail, step)
        if action in ("filtered", "rejected"):
            self.left_out[split].update(ids)
        if row.get("batch"):
            self.by_batch[Path(row["batch"]).name] = {"step": step, "split": split}


def read_events(exp_dir: Path, damage: DamagedFiles) -> Events:
    events = Events()
    for path in sorted(exp_dir.glob("guard/events*.jsonl")):
        with damage.reading(path):
            stop = ""
            for _, line in numbered_lines(path):
                try:
                    row = orjson.loads(line)
                except orjson.JSONDecodeError:  # a line that a full disk cut short
                    continue
                check_format_version(row.get("format_version", FORMAT_VERSION), path)
                events.add(row)
                stop = str(row["detail"]) if row["action"] == "stopped" else ""
            if stop:
                events.last_stop, events.stopped_at = stop, path.stat().st_mtime
    return events
