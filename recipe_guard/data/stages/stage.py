"""What the stages of preparation share: skipping, resuming, and keeping the ledger.

Each stage stores its own verdicts, and the ledger is those laid over one another. So a stage that runs
again with other options takes back what it said before.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Verdict
from recipe_guard.common.files import FORMAT_VERSION, digest, read_json, read_jsonl, write_json, write_jsonl
from recipe_guard.data.layout import FILTERED_SPLITS, DataDir
from recipe_guard.data.ledger import Row, Tally, printable, read_ledger, write_ledger

log = logging.getLogger(__name__)

STAGES = ("import", "fbank", "bpe", "limits")


@dataclass(frozen=True)
class Tolerance:
    max_rejected: float
    excluded: frozenset[str] = frozenset()  # whatever is wrong with these in train or dev is outside the budget


class Stage:
    def __init__(self, data: DataDir, name: str, *inputs: Any) -> None:
        """`inputs` is all that the result depends on, beyond the stage before."""
        self.data, self.name = data, name
        position = STAGES.index(name)
        self._earlier, self._later = STAGES[:position], STAGES[position + 1 :]
        if self._earlier and not self._stamp(before := self._earlier[-1]).exists():
            raise RecipeError(
                f"Stage {position - 1} ({before}) has not finished in {data.root}. "
                "Run `recipe-guard prepare` from that stage."
            )
        upstream = [read_json(self._stamp(name))["fingerprint"] for name in self._earlier]
        self._fingerprint = digest(FORMAT_VERSION, upstream, *inputs)

    def is_up_to_date(self) -> bool:
        if not self._stamp(self.name).exists():
            return False
        stamp = read_json(self._stamp(self.name))
        present = all((self.data.root / name).exists() for name in stamp["outputs"])
        if current := present and not stamp["retry"] and stamp["fingerprint"] == self._fingerprint:
            log.info(f"{self.name}: inputs and options are unchanged, so there is nothing to do.")
        return bool(current)

    def begin(self) -> None:
        """Remove what this stage and the later ones wrote, so that nothing stale looks finished."""
        for name in (*reversed(self._later), self.name):
            if self._stamp(name).exists():
                for output in read_json(self._stamp(name))["perishable"]:
                    (self.data.root / output).unlink(missing_ok=True)
                self._stamp(name).unlink()

    def record_rows(self, split: str, rows: Iterable[Row]) -> None:
        write_ledger(self._verdicts(self.name, split), rows)

    def record_verdicts(self, split: str, verdicts: Mapping[str, Verdict]) -> None:
        rows = ({"id": key, "verdict": replace(v, detail=printable(v.detail))} for key, v in verdicts.items())
        write_jsonl(self._verdicts(self.name, split), rows)

    def finish(self, outputs: Iterable[Path], lasting: Iterable[Path] = (), retry: bool = False) -> None:
        """`lasting` outputs stay in place until they are replaced. With `retry`, the next run is not skipped."""
        splits = self.data.splits()
        for split in splits:
            write_ledger(self.data.ledger(split), self._merged_rows(split))
        perishable = [*outputs, *(self._verdicts(self.name, split) for split in splits)]
        stamp = {
            "fingerprint": self._fingerprint,
            "retry": retry,
            "perishable": [str(path.relative_to(self.data.root)) for path in perishable],
            "outputs": [str(path.relative_to(self.data.root)) for path in (*perishable, *lasting)],
        }
        write_json(self._stamp(self.name), stamp)

    def conclude(self, tolerance: Tolerance) -> None:
        """Show this stage's faults and the totals, and stop if too much has been rejected so far."""
        tallies = [Tally(split, self._excusing(split, tolerance.excluded)) for split in self.data.splits()]
        reasons = [reason for tally in tallies if (reason := tally.reason_to_stop(tolerance.max_rejected))]
        for tally in tallies:
            for cause in tally.causes(None if reasons else [self.name]):
                log.warning(cause)
        for tally in tallies:
            log.info(tally.totals())
        if reasons:
            raise RecipeError("\n".join([*reasons, f"Every utterance is listed in {self.data.root}/ledger."]))

    def _excusing(self, split: str, excluded: frozenset[str]) -> Iterable[Row]:
        for row in self._merged_rows(split):
            row.requested |= row.status == "rejected" and split in FILTERED_SPLITS and row.id in excluded
            yield row

    def _merged_rows(self, split: str) -> Iterable[Row]:
        first, *rest = (*self._earlier, self.name)
        layers = {
            name: {row["id"]: Verdict(**row["verdict"]) for row in read_jsonl(self._verdicts(name, split))}
            for name in rest
        }
        for row in read_ledger(self._verdicts(first, split)):
            for name, verdicts in layers.items():
                if row.id in verdicts:
                    row.record(name, verdicts[row.id])
            yield row

    def _stamp(self, name: str) -> Path:
        return self.data.state / f"{name}.json"

    def _verdicts(self, name: str, split: str) -> Path:
        return self.data.state / name / f"{split}.jsonl"


def remove_unused(folder: Path, used: Iterable[str]) -> None:
    """Clear one of our own folders of what earlier runs left there."""
    names = {Path(path).name for path in used}
    for path in folder.glob("*"):
        if path.name not in names:
            path.unlink()
