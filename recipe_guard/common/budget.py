"""The one rule, for preparation and training alike, on how much may be rejected before a run stops."""

from dataclasses import dataclass

from recipe_guard.common.console import hours, plural

_FEWEST_THAT_STOP = 3  # one or two bad files are a large share of a tiny split, yet no sign of a broken one


@dataclass
class Amount:
    utterances: int = 0
    seconds: float = 0.0

    def add(self, seconds: float, utterances: int = 1) -> None:
        self.utterances += utterances
        self.seconds += seconds

    def __str__(self) -> str:
        return f"{plural(self.utterances, 'utterance')} ({hours(self.seconds)})"


def over_budget(split: str, rejected: Amount, total: Amount, max_rejected: float) -> str | None:
    """Why the run must stop, or None."""
    if max_rejected >= 1 or rejected.utterances < _FEWEST_THAT_STOP:
        return None
    by_count = rejected.utterances / total.utterances
    by_hours = rejected.seconds / total.seconds if total.seconds else 0.0
    if max(by_count, by_hours) <= max_rejected:
        return None
    return (
        f"{split}: rejected {rejected.utterances:,} of {plural(total.utterances, 'utterance')}, which is "
        f"{by_count:.1%} of them and {by_hours:.1%} of the hours; the budget is {max_rejected:.1%}. "
        "Fix the data, or raise --max-rejected."
    )
