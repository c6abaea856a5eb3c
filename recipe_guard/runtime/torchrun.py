"""torchrun, with time for the ranks to save: `python -m recipe_guard.runtime.torchrun ARGUMENTS`.

torchrun kills its ranks 30 s after it gets a signal, or after one of them fails. Both are when rank 0 writes a
checkpoint, which takes longer on a network disk. Only a recent torch has a setting for the first, and none for the
second.
"""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed.elastic.multiprocessing.api import PContext, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from recipe_guard.common.errors import RecipeError, UsageError, exiting_on_errors

_SETTING = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"  # torch's own name for it
_DEFAULT_SECONDS_TO_SAVE = 300


@contextmanager
def supervising_ranks() -> Iterator[None]:
    """Around torchrun's launcher: let the ranks save before they are killed, and say how they ended."""
    seconds = os.environ.get(_SETTING, str(_DEFAULT_SECONDS_TO_SAVE))
    if not seconds.isdecimal():
        raise UsageError(f"{_SETTING} is {seconds!r}. Set it to a whole number of seconds.")
    close = PContext.close

    def close_patiently(ranks: PContext, death_sig: signal.Signals | None = None, timeout: int = 0) -> None:
        close(ranks, death_sig, int(seconds))

    logging.getLogger(PContext.__module__).setLevel(logging.CRITICAL)
    PContext.close = close_patiently  # type: ignore[method-assign, assignment]
    try:
        yield
    except SignalException:
        raise RecipeError("Stopped by a signal. Run the same command again to resume.") from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise RecipeError(f"Rank {rank} was killed by {failure.signal_name()}. Run again to resume.") from None
        raise SystemExit(failure.exitcode) from None  # the rank has said why
    finally:
        PContext.close = close  # type: ignore[method-assign]


if __name__ == "__main__":
    from torch.distributed.run import parse_args, run

    with exiting_on_errors(), supervising_ranks():
        run(parse_args(None))
