"""What preparation rejected, as far as training has to take its word for it."""

from recipe_guard.common.faults import Verdict, rejected
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import read_ledger

_JUDGED_AGAIN = ("too_short", "infeasible")  # they depend on the model


def lasting_rejections(data: DataDir, split: str) -> dict[str, Verdict]:
    rows = read_ledger(data.ledger(split)) if data.ledger(split).exists() else ()
    return {
        row.id: rejected(row.code, row.detail, requested=row.requested)
        for row in rows
        if row.status == "rejected" and (row.requested or row.code not in _JUDGED_AGAIN)
    }
