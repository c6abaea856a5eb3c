"""Getting as much as can be had from a batch that fails as a whole."""

from collections.abc import Callable, Iterator, Sequence
from traceback import clear_frames
from typing import TypeVar

from recipe_guard.runtime.failures import is_fatal, release_memory

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_halves(
    work: Callable[[Sequence[Item]], Result],
    items: Sequence[Item],
    may_retry: Callable[[Exception], bool] = lambda error: True,
) -> Iterator[tuple[Sequence[Item], Result | Exception]]:
    """Halve `items` until `work` succeeds. Yields each part in order with its result, or a lone item with its error."""
    outcome: Result | Exception
    try:
        outcome = work(items)
    except Exception as error:
        if is_fatal(error) or not may_retry(error):
            raise
        clear_frames(error.__traceback__)  # they hold the activations
        outcome = error
        release_memory()
    if isinstance(outcome, Exception) and (middle := len(items) // 2):
        yield from in_halves(work, items[:middle], may_retry)
        yield from in_halves(work, items[middle:], may_retry)
    else:
        yield items, outcome
