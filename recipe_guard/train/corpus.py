"""The cuts that training reads, less those that the limits or the real model rule out."""

import logging
import re
from dataclasses import dataclass

from recipe_guard.budget import Amount
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import Verdict, read_ledger, rejected
from recipe_guard.data.limits import Limits
from recipe_guard.data.tokenizer import Tokenizer
from recipe_guard.errors import RecipeError
from recipe_guard.guards.batch import Fault
from recipe_guard.guards.guard import Guard

log = logging.getLogger(__name__)

_PERTURBED = re.compile(r"_sp[01]\.[0-9]$")


@dataclass(frozen=True)
class Split:
    table: CutTable
    rows: list[int]  # of the table, to be used
    seconds: list[float]  # of those rows
    token_counts: list[int]  # of those rows


def admit(
    name: str, table: CutTable, data: DataDir, tokenizer: Tokenizer, heads: tuple[str, ...], guard: Guard
) -> Split:
    limits, unfit = Limits.load(data.prepared(data.limits)), _rejected_for_good(data, name)
    split, left_out = Split(table, [], [], []), []
    for row, tokens in enumerate(table.tokens(tokenizer)):
        cut_id, seconds = table.ids[row], table.seconds[row]
        earlier = unfit.get(cut_id) or unfit.get(_PERTURBED.sub("", cut_id))
        verdict = earlier or limits.judge(cut_id, seconds, guard.output_frames(table.frames(row)), tokens, heads)
        if verdict:
            left_out.append(Fault(cut_id, verdict.code, verdict.detail, seconds, table.source(row), verdict.requested))
        else:
            split.rows.append(row)
            split.seconds.append(seconds)
            split.token_counts.append(len(tokens))
    guard.expect(name, table.seconds, left_out)
    if not split.rows:
        raise RecipeError(f"{name}: no cut is left to use, of {len(table)}. The events and the ledger say why.")
    log.info(f"{name}: using {Amount(len(split.rows), sum(split.seconds))} of {len(table):,}.")
    return split


def _rejected_for_good(data: DataDir, split: str) -> dict[str, Verdict]:
    """The ledger's rejections, but for those that depend on the model and so are judged again here."""
    rows = read_ledger(data.ledger(split)) if data.ledger(split).exists() else ()
    return {
        row.id: rejected(row.code, row.detail, requested=row.requested)
        for row in rows
        if row.status == "rejected" and (row.requested or row.code not in ("too_short", "infeasible"))
    }
