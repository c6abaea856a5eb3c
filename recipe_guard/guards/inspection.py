"""A saved batch as a table."""

from collections import defaultdict
from pathlib import Path

from recipe_guard.common import batch as batches
from recipe_guard.common.feasibility import usual_output_frames
from recipe_guard.guards.batch_checks import BatchChecks
from recipe_guard.guards.saved_batch import load_batch

_TEXT_SHOWN = 60


def describe_batch(path: Path) -> str:
    batch = load_batch(path)
    findings = batch.get("findings")
    if findings is None:  # icefall's: look for what can be seen without the model
        findings = [vars(fault) for fault in BatchChecks((), None, None, 0, usual_output_frames)(batch)[1]]
    codes = {finding["id"]: finding["code"] for finding in findings}

    supervisions, own = batch["supervisions"], defaultdict(list)
    columns = batches.owners(batch), batches.as_list(supervisions["num_frames"]), supervisions["text"]
    for row, frames, text in zip(*columns, strict=False):
        own[row].append((str(frames), str(text)))
    table = [("", "row", "id", "frames", "min", "max", "fault", "text")]
    for row, (name, features) in enumerate(zip(batch["cut_ids"], batch["inputs"], strict=True)):
        frames, text = (" + ".join(pair[column] for pair in own[row]) or "-" for column in (0, 1))
        extremes = (f"{value:.1f}" for value in features.float().aminmax()) if features.numel() else ("-", "-")
        shown = text if len(text) <= _TEXT_SHOWN else f"{text[: _TEXT_SHOWN - 3]}..."
        low, high = extremes
        table.append(("*" if name in codes else "", str(row), name, frames, low, high, codes.get(name, ""), shown))

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    details = [f"* {finding['id']} {finding['detail']}".replace("*  ", "* ") for finding in findings]
    heading = f"{path}: inputs {tuple(batch['inputs'].shape)}, {len(supervisions['text'])} supervisions"
    return "\n".join([heading, *lines, *(details or ["No fault shows without running the model."])])
