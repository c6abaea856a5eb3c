"""The cuts that training reads, less those that the limits or the real model rule out."""

import logging
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from recipe_guard.common.budget import Amount
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Fault, Verdict, rejected
from recipe_guard.common.features import num_frames
from recipe_guard.common.limits import Limits
from recipe_guard.data.layout import DataDir, unperturbed
from recipe_guard.data.ledger import read_ledger
from recipe_guard.guards.guard import Guard
from recipe_guard.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Texts(Protocol):
    def __getitem__(self, row: int, /) -> str | None: ...


class Table(Protocol):
    @property
    def texts(self) -> Texts: ...


@dataclass(frozen=True)
class Split:
    table: Table
    rows: Sequence[int]  # of the table, to be used
    seconds: Sequence[float]  # of those rows
    token_counts: Sequence[int]  # of those rows


class Gate:
    """Sees each cut of a split once, and then tells the guard which it has left out."""

    def __init__(self, name: str, data: DataDir, tokenizer: Tokenizer, heads: tuple[str, ...], guard: Guard) -> None:
        self._name, self._tokenizer, self._heads, self._guard = name, tokenizer, heads, guard
        self._limits, self._unfit = Limits.load(data.prepared(data.limits)), _rejected_for_good(data, name)
        self._seconds, self._left_out = array("d"), list[Fault]()

    def count_tokens(self, cut_id: str, seconds: float, text: str | None, source: Callable[[], str]) -> int | None:
        """None if the cut is left out."""
        self._seconds.append(seconds)
        (tokens,), frames = self._tokenizer.encode([text or ""]), self._guard.output_frames(num_frames(seconds))
        earlier = self._unfit.get(cut_id) or self._unfit.get(unperturbed(cut_id))
        if verdict := earlier or self._limits.judge(cut_id, seconds, frames, tokens, self._heads):
            self._left_out.append(Fault(cut_id, verdict.code, verdict.detail, seconds, source(), verdict.requested))
            return None
        return len(tokens)

    def lose(self, faults: Iterable[Fault], were_seen: bool) -> None:
        """Cuts that cannot be read. Those that `count_tokens` has not seen add to the size of the split."""
        for fault in faults:
            self._left_out.append(fault)
            if not were_seen:
                self._seconds.append(fault.seconds)

    def close(self, split: Split) -> Split:
        name, total = self._name, len(self._seconds)
        self._guard.expect(name, self._seconds, self._left_out)
        if not split.rows:
            raise RecipeError(f"{name}: no cut is left to use, of {total}. The events and the ledger say why.")
        log.info(f"{name}: using {Amount(len(split.rows), sum(split.seconds))} of {total:,}.")
        return split


def _rejected_for_good(data: DataDir, split: str) -> dict[str, Verdict]:
    """The ledger's rejections, but for those that depend on the model and so are judged again here."""
    rows = read_ledger(data.ledger(split)) if data.ledger(split).exists() else ()
    return {
        row.id: rejected(row.code, row.detail, requested=row.requested)
        for row in rows
        if row.status == "rejected" and (row.requested or row.code not in ("too_short", "infeasible"))
    }
