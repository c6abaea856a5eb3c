"""What training left out and why: the event log, the saved batches and the running totals."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import orjson

from recipe_guard.common.batch import Batch
from recipe_guard.common.budget import Amount, over_budget
from recipe_guard.common.console import plural, some
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import FORMAT_VERSION, Json
from recipe_guard.guards.saved_batch import save_batch

log = logging.getLogger(__name__)

_LINES_PER_CAUSE = 5
_FEWEST_TO_ESTIMATE_FROM = 1000


@dataclass
class Counts:
    steps: int = 0  # attempted
    updates: int = 0
    utterances: int = 0  # trained on, over all epochs
    seconds: float = 0.0
    failed_steps: int = 0
    model_faults: int = 0  # batches, of any rank, that were skipped with no utterance to blame
    skipped_utterances: int = 0  # in those
    overflows: int = 0
    splits: int = 0

    def add_update(self, used: Amount) -> None:
        self.updates += 1
        self.utterances += used.utterances
        self.seconds += used.seconds


@dataclass
class Record:
    """Each rank writes its own events. The totals are the same on every rank."""

    folder: Path
    rank: int
    max_saved_bytes: int
    counts: Counts = field(default_factory=Counts)
    rejected: dict[str, dict[str, Fault]] = field(default_factory=lambda: defaultdict(dict))
    expected: dict[str, Amount] = field(default_factory=dict)
    seen: dict[str, Amount] = field(default_factory=lambda: defaultdict(Amount))
    _seen_before: dict[str, Amount] = field(default_factory=dict)  # this run was resumed
    _logged: Counter[str] = field(default_factory=Counter)

    def event(self, code: str, action: str, detail: str, ids: Sequence[str] = (), **more: Any) -> None:
        row = {"code": code, "action": action, "ids": list(ids), "detail": detail, "rank": self.rank}
        row |= {"step": self.counts.steps, **more, "format_version": FORMAT_VERSION}
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"events{f'-rank{self.rank}' if self.rank else ''}.jsonl").open("ab") as file:
            file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
        self._logged[code] += 1
        if self._logged[code] <= _LINES_PER_CAUSE:
            saved = f" The batch is in {more['batch']}." if more.get("batch") else ""
            log.warning(f"{detail} [{code}: {action}]{saved}")
        elif self._logged[code] == _LINES_PER_CAUSE + 1:
            log.warning(f"Further events of the kind {code} go only to {self.folder}.")

    def save(self, batch: Batch | None, faults: Sequence[Fault], note: str = "") -> str | None:
        if not batch or "inputs" not in batch:
            return None
        name = f"batch-step{self.counts.steps}-rank{self.rank}"
        path = save_batch(self.folder / "batches", name, batch, faults, note, self.max_saved_bytes)
        return str(path) if path else None

    def report(self, split: str, faults: Iterable[Fault], action: str, batch: Batch | None = None) -> None:
        """Each utterance is reported once, however many epochs meet it."""
        faults = list(faults)
        if new := [fault for fault in faults if fault.id not in self.rejected[split]]:
            in_batch = batch is not None and any(fault.id in batch.get("cut_ids", ()) for fault in new)
            path = self.save(batch, faults) if in_batch else None
            for fault in new:
                self.event(fault.code, action, str(fault), [fault.id], split=split, batch=path)

    def expect(self, split: str, total: Amount, left_out: Sequence[Fault]) -> bool:
        """Take a split's size, and what no batch will hold. Returns whether that adds to the budget's burden."""
        self.expected[split] = total
        if self.rank == 0:
            self.report(split, left_out, "filtered")
        has_news = any(not fault.requested and fault.id not in self.rejected[split] for fault in left_out)
        self.reject(split, left_out)
        return has_news

    def reject(self, split: str, faults: Iterable[Fault], recovered: Iterable[str] = ()) -> None:
        for name in recovered:  # its file was repaired, or came back
            self.rejected[split].pop(name, None)
        for fault in faults:
            self.rejected[split].setdefault(fault.id, fault)

    def reason_to_stop(self, split: str, max_rejected: float, is_final: bool = False) -> str | None:
        seen = max(self.seen[split], self._seen_before.get(split, Amount()), key=lambda amount: amount.utterances)
        total = self.expected.get(split, seen)
        if split not in self.expected and total.utterances < (1 if is_final else _FEWEST_TO_ESTIMATE_FROM):
            return None
        faults = [fault for fault in self.rejected[split].values() if not fault.requested]
        reason = over_budget(split, Amount(len(faults), sum(fault.seconds for fault in faults)), total, max_rejected)
        causes = ", ".join(f"{count} {code}" for code, count in Counter(f.code for f in faults).most_common())
        return reason and f"{reason} The causes: {causes}; see {self.folder}."

    def summary(self) -> str:
        counts = self.counts
        trained = Amount(counts.utterances, counts.seconds)
        lines = [f"Trained on {trained}, counting every epoch, in {plural(counts.updates, 'update')}."]
        for split, faults in self.rejected.items():
            by_code = defaultdict(list)
            for fault in faults.values():
                by_code[fault.code].append(fault)
            for code, group in by_code.items():
                amount = Amount(len(group), sum(fault.seconds for fault in group))
                lines.append(f"Left out of {split}: {amount}, {code}: {some([fault.id for fault in group])}.")
        if counts.model_faults:
            skipped = f"{plural(counts.skipped_utterances, 'utterance')} in {plural(counts.model_faults, 'batch')}"
            lines.append(f"Skipped because the model failed on them: {skipped}.")
        if len(lines) == 1:
            lines.append("No utterance was left out.")
        notes = {
            "Steps that made no update because they failed": counts.failed_steps,
            "Steps skipped to lower the fp16 scale": counts.overflows,
            "Batch sizes that were split to fit in memory": counts.splits,
        }
        return "\n".join([*lines, *(f"{what}: {count:,}." for what, count in notes.items() if count)])

    def state_dict(self) -> Json:
        rejected = {split: [asdict(fault) for fault in faults.values()] for split, faults in self.rejected.items()}
        seen = {split: asdict(amount) for split, amount in (self._seen_before | self.seen).items()}
        return {"counts": asdict(self.counts), "rejected": rejected, "seen": seen}

    def load_state_dict(self, state: Json) -> None:
        self.counts = Counts(**state["counts"])
        self._seen_before = {split: Amount(**amount) for split, amount in state["seen"].items()}
        for split, faults in state["rejected"].items():
            self.reject(split, (Fault(**fault) for fault in faults))
