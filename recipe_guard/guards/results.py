"""What comes of a batch, and what the batches of a run add up to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from recipe_guard.common.budget import Amount, over_budget
from recipe_guard.common.console import plural, some
from recipe_guard.common.corpora import corpus_of, label_of
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import Json, digest

_FEWEST_TO_ESTIMATE_FROM = 1000


@dataclass(frozen=True)
class Result:
    """Sums over the utterances that were used: this rank's for a step, all ranks' for validation."""

    loss: float = 0.0
    utterances: int = 0
    frames: int = 0  # of input
    info: dict[str, Any] = field(default_factory=dict)  # what the loss function returned beside the loss
    updated: bool = False  # the optimizer stepped
    grad_norm: float = 0.0  # of this rank's gradient, before clipping


@dataclass
class Outcome:
    """What became of a batch on one rank. The ranks vote by exchanging these."""

    result: Result = field(default_factory=Result)
    used: list[tuple[str, float]] = field(default_factory=list)  # the id and the seconds of each utterance in it
    faults: list[Fault] = field(default_factory=list)
    too_big: list[tuple[int, int]] = field(default_factory=list)  # (utterances, frames) that had to be split
    unused_parameters: frozenset[int] = frozenset()
    overflowed: bool = False  # only the fp16 scale was too high
    model_fault: str = ""  # a failure for which no utterance is to blame
    skipped: list[str] = field(default_factory=list)  # because of it
    fails_everything: bool = False  # valid data fails too
    stop: str = ""  # why the run must end
    error: Exception | None = None  # behind the model's fault or the stop

    def as_vote(self) -> "Outcome":
        """Without what may not pickle."""
        return replace(self, result=replace(self.result, info={}), error=None)


def add_up(results: Iterable[Result]) -> Result:
    loss, utterances, frames, info = 0.0, 0, 0, dict[str, float]()
    for result in results:
        loss, utterances, frames = loss + result.loss, utterances + result.utterances, frames + result.frames
        for name, value in result.info.items():
            info[name] = info.get(name, 0.0) + float(value)
    return Result(loss, utterances, frames, info)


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
    rollbacks: int = 0

    def add_update(self, used: Amount) -> None:
        self.updates += 1
        self.utterances += used.utterances
        self.seconds += used.seconds


class Totals:
    """What a run has trained on and left out so far. It is the same on every rank."""

    def __init__(self) -> None:
        self.counts = Counts()
        self.rejected: dict[str, dict[str, Fault]] = defaultdict(dict)
        self.expected: dict[str, Amount] = {}
        self.corpora: dict[str, Amount] = {}  # the size of each, if train has several
        self.drawn = Counter[str]()  # utterances of each of those, over all epochs
        self.best_on_dev: dict[str, float] = {}  # by measure
        self._seen: dict[str, dict[str, float]] = defaultdict(dict)  # seconds by id, where the size is not known
        self._versions: dict[str, list[str]] = defaultdict(list)  # of each split's data
        # From before this run was resumed:
        self._seen_before: dict[str, Amount] = {}
        self._versions_before: dict[str, list[str]] = {}
        self._unconfirmed: dict[str, set[str]] = defaultdict(set)  # rejected then, and not met since

    def expect(self, split: str, total: Amount, left_out: Sequence[Fault], version: str) -> None:
        self.expected[split] = total
        self._versions[split].append(digest(total.utterances, sorted(fault.id for fault in left_out), version))
        self._unconfirmed[split] -= {fault.id for fault in left_out}
        self._forget_if_changed(split)

    def reject(self, split: str, faults: Iterable[Fault]) -> None:
        for fault in faults:
            self.rejected[split].setdefault(fault.id, fault)
            self._unconfirmed[split].discard(fault.id)

    def add(self, split: str, outcome: Outcome) -> None:
        for name, _ in outcome.used:  # its file may have been repaired, or come back
            self.rejected[split].pop(name, None)
        if self.corpora and split == "train":
            self.drawn.update(corpus_of(name, self.corpora) for name, _ in outcome.used)
        self.reject(split, outcome.faults)
        self.counts.splits += len(outcome.too_big)
        if split not in self.expected:
            self._seen[split].update([*outcome.used, *((fault.id, fault.seconds) for fault in outcome.faults)])

    def why_over_budget(self, split: str, max_rejected: float, is_final: bool) -> str | None:
        total = self.expected.get(split) or self._most_seen(split)
        if split not in self.expected and total.utterances < (1 if is_final else _FEWEST_TO_ESTIMATE_FROM):
            return None
        faults = [fault for fault in self.rejected[split].values() if not fault.requested]
        for corpus, size in self.corpora.items() if split == "train" else ():
            own = [fault for fault in faults if corpus_of(fault.id, self.corpora) == corpus]
            if reason := _why_too_many(label_of(split, corpus), own, size, max_rejected):
                return reason
        return _why_too_many(split, faults, total, max_rejected)

    def summary(self) -> str:
        counts = self.counts
        trained = _amount(counts.utterances, counts.seconds)
        lines = [f"Trained on {trained}, counting every epoch, in {plural(counts.updates, 'update')}."]
        for split, faults in self.rejected.items():
            by_code = defaultdict(list)
            for fault in faults.values():
                by_code[fault.code].append(fault)
            for code, group in by_code.items():
                amount = _amount(len(group), sum(fault.seconds for fault in group))
                lines.append(f"Left out of {split}: {amount}, {code}: {some([fault.id for fault in group])}.")
        if counts.model_faults:
            skipped = f"{plural(counts.skipped_utterances, 'utterance')} in {plural(counts.model_faults, 'batch')}"
            lines.append(f"Skipped because the model failed on them: {skipped}.")
        if len(lines) == 1:
            lines.append("No utterance was left out.")
        if total := self.drawn.total():
            drawn = (f"{count:,} ({count / total:.1%}) from {name}" for name, count in sorted(self.drawn.items()))
            lines.insert(1, f"Drawn: {', '.join(drawn)}.")
        notes = {
            "Steps that made no update because they failed": counts.failed_steps,
            "Steps skipped to lower the fp16 scale": counts.overflows,
            "Batch sizes that were split to fit in memory": counts.splits,
            "Rollbacks after the model diverged": counts.rollbacks,
        }
        return "\n".join([*lines, *(f"{what}: {count:,}." for what, count in notes.items() if count)])

    def state_dict(self) -> Json:
        rejected = {split: [asdict(fault) for fault in faults.values()] for split, faults in self.rejected.items()}
        seen = {split: asdict(self._most_seen(split)) for split in self._seen_before | self._seen}
        state = {"counts": asdict(self.counts), "rejected": rejected, "seen": seen, "versions": dict(self._versions)}
        return state | {"best_on_dev": dict(self.best_on_dev)} | ({"drawn": dict(self.drawn)} if self.drawn else {})

    def load_state_dict(self, state: Json) -> None:
        self.counts, self.best_on_dev = Counts(**state["counts"]), dict(state.get("best_on_dev", {}))
        self._seen_before = {split: Amount(**amount) for split, amount in state["seen"].items()}
        self._versions_before, self.drawn = state.get("versions", {}), Counter(state.get("drawn", {}))
        for split, faults in state["rejected"].items():
            earlier = {fault["id"]: Fault(**fault) for fault in faults if fault["id"] not in self.rejected[split]}
            self.rejected[split] |= earlier
            self._unconfirmed[split] = set(earlier)
            self._forget_if_changed(split)

    def _most_seen(self, split: str) -> Amount:
        now = Amount(len(self._seen[split]), sum(self._seen[split].values()))
        return max(now, self._seen_before.get(split, now), key=lambda amount: amount.utterances)

    def _forget_if_changed(self, split: str) -> None:
        """What was wrong with the data before may have been put right, and other data gives other figures on dev."""
        if (before := self._versions_before.get(split)) and not set(self._versions[split]) <= set(before):
            self.best_on_dev.clear()
            for name in self._unconfirmed.pop(split, ()):
                self.rejected[split].pop(name, None)


def _why_too_many(label: str, faults: Sequence[Fault], total: Amount, max_rejected: float) -> str | None:
    reason = over_budget(label, Amount(len(faults), sum(fault.seconds for fault in faults)), total, max_rejected)
    causes = ", ".join(f"{count} {code}" for code, count in Counter(fault.code for fault in faults).most_common())
    return reason and f"{reason} The causes: {causes}"


def _amount(utterances: int, seconds: float) -> str:
    """Not every kind of batch shows how long its utterances are."""
    return str(Amount(utterances, seconds)) if seconds else plural(utterances, "utterance")
