"""One row for each input utterance: kept, repaired or rejected, and why."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.budget import Amount, over_budget
from recipe_guard.common.corpora import label_of, own_id
from recipe_guard.common.errors import UsageError
from recipe_guard.common.faults import Status, Verdict, rejected
from recipe_guard.common.files import FORMAT_VERSION, Json, read_prepared_rows, write_jsonl
from recipe_guard.data.layout import FILTERED_SPLITS, DataDir

STATUSES: tuple[Status, ...] = ("kept", "repaired", "rejected")
_EXAMPLES_PER_CAUSE = 3

_JUDGED_AGAIN = ("too_short", "infeasible")  # they depend on the model


def printable(text: str) -> str:
    """Spell out the bytes that were not UTF-8, which JSON cannot hold."""
    return text if text.isascii() else text.encode(errors="surrogateescape").decode(errors="backslashreplace")


@dataclass(slots=True)
class Row:
    id: str
    seconds: float
    source: str
    status: Status = "kept"
    stage: str = ""
    code: str = ""
    detail: str = ""
    requested: bool = False
    corpus: str = ""  # in train, if that has several

    def record(self, stage: str, verdict: Verdict) -> None:
        """A rejection stands, and replaces a repair."""
        if self.status != "rejected":
            self.status, self.stage, self.code = verdict.status, stage, verdict.code
            self.detail, self.requested = printable(verdict.detail), verdict.requested
            self.source = printable(verdict.source) or self.source

    def to_json(self) -> Json:
        row = {"id": self.id, "status": self.status, "seconds": round(self.seconds, 4), "source": self.source}
        if self.corpus:
            row["corpus"] = self.corpus
        if self.status != "kept":
            row |= {"stage": self.stage, "code": self.code, "detail": self.detail, "requested": self.requested}
        return row | {"format_version": FORMAT_VERSION}

    def __str__(self) -> str:
        return f"{self.source}: {self.id} {self.detail}"


def write_ledger(path: Path, rows: Iterable[Row]) -> None:
    write_jsonl(path, (row.to_json() for row in rows))


def read_ledger(path: Path) -> Iterator[Row]:
    return read_prepared_rows(path, lambda row: Row(**row))


class Tally:
    """The totals of a split and of each of its corpora, and a few examples of each cause."""

    def __init__(self, split: str, rows: Iterable[Row] = ()) -> None:
        self.split = split
        self._by_corpus: dict[str, Tally] = {}
        self.total = Amount()
        self.by_status = {status: Amount() for status in STATUSES}
        self.by_cause: dict[tuple[str, Status, str], Amount] = defaultdict(Amount)
        self.examples: dict[tuple[str, Status, str], list[Row]] = defaultdict(list)
        self.requested = Amount()
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        self._count(row)
        if row.corpus:
            if row.corpus not in self._by_corpus:
                self._by_corpus[row.corpus] = Tally(label_of(self.split, row.corpus))
            self._by_corpus[row.corpus]._count(row)

    def by_corpus(self) -> list["Tally"]:
        """Each has a budget of its own, so that a large corpus cannot hide a small broken one."""
        return list(self._by_corpus.values()) or [self]

    def _count(self, row: Row) -> None:
        self.total.add(row.seconds)
        self.by_status[row.status].add(row.seconds)
        if row.requested:
            self.requested.add(row.seconds)
        if row.status != "kept":
            cause = (row.stage, row.status, row.code)
            self.by_cause[cause].add(row.seconds)
            if len(self.examples[cause]) < _EXAMPLES_PER_CAUSE:
                self.examples[cause].append(row)

    def causes(self, stage: str | None = None, count_others: bool = False) -> Iterator[str]:
        """With examples. Other stages than `stage` have shown theirs, so they get at most a line."""
        for cause, amount in sorted(self.by_cause.items(), key=lambda item: -item[1].utterances):
            its_stage, status, code = cause
            heading = f"{self.split}: {status} {amount}: {code}"
            if stage in (None, its_stage):
                unshown = amount.utterances - len(self.examples[cause])
                yield "\n    ".join(
                    [heading, *map(str, self.examples[cause]), *[f"and {unshown:,} more"] * (unshown > 0)]
                )
            elif count_others:
                yield f"{heading}, at {its_stage}"

    def totals(self) -> str:
        parts = (f"{status} {amount}" for status, amount in self.by_status.items())
        on_request = f", {self.requested.utterances:,} of them on request" if self.requested.utterances else ""
        return f"{self.split}: {', '.join(parts)}{on_request}"

    def reason_to_stop(self, max_rejected: float) -> str | None:
        lost = self.by_status["rejected"]
        if lost.utterances == self.total.utterances:
            return f"{self.split}: nothing is left of its {self.total}."
        unasked = Amount(lost.utterances - self.requested.utterances, lost.seconds - self.requested.seconds)
        return over_budget(self.split, unasked, self.total, max_rejected)


def excluded_ids(data: DataDir, listed: frozenset[str]) -> frozenset[str]:
    """Those of --exclude as the ledger has them. An id needs the name of its corpus only if two have that id."""
    if not (listed and (corpora := data.corpora())):
        return listed
    meant = defaultdict(list)
    for row in (row for split in data.splits() if split in FILTERED_SPLITS for row in read_ledger(data.ledger(split))):
        if (name := row.id if row.id in listed else own_id(row.id, corpora)) in listed:
            meant[name].append(row.id)
    for name, ids in meant.items():
        if len(ids) > 1 and name not in ids:
            raise UsageError(f"--exclude lists {name}, which several corpora have. Write {' or '.join(ids)}.")
    return frozenset(name if name in meant[name] or not meant[name] else meant[name][0] for name in listed)


def lasting_rejections(data: DataDir, split: str) -> dict[str, Verdict]:
    """What preparation rejected, as far as training has to take its word for it."""
    rows = read_ledger(data.ledger(split)) if data.ledger(split).exists() else ()
    return {
        row.id: rejected(row.code, row.detail, requested=row.requested)
        for row in rows
        if row.status == "rejected" and (row.requested or row.code not in _JUDGED_AGAIN)
    }
