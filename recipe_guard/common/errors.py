"""Errors whose message is all that a user needs. The command line prints them without a traceback."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class RecipeError(Exception):
    """Bad data or a failed run."""

    exit_code = 1


class UsageError(RecipeError):
    """Options that cannot work."""

    exit_code = 2


class TrainingStopped(RecipeError):
    """A guard ended the run. The message names the cause."""


class ModelFailed(TrainingStopped):
    """The cause lies in the weights, so there is no use in resuming from them."""

    def __init__(self, cause: str, remedy: str = "", code: str = "diverged") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause, self.code = cause, code


def first_line(error: BaseException) -> str:
    """Libraries append pages of context to a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def exiting_on_errors() -> Iterator[None]:
    """What the user can mend gets a message and an exit code. Only a bug gets a traceback."""
    try:
        yield
    except RecipeError as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            where = f" ({error.filename})" if error.filename else ""
            _fail(f"The disk is full{where}: {error.strerror}. Free some space and run again; finished work is kept.")
        if "No usable temporary directory" in str(error):
            _fail(f"{error.strerror}. Free some space there, or set TMPDIR.")
        if not error.filename:
            raise
        _fail(f"{error.filename}: {error.strerror}.")


def _fail(message: str, exit_code: int = 1) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(exit_code)
