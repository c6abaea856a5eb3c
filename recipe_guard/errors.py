"""Errors whose message is all that a user needs. The command line prints them without a traceback."""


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


def first_line(error: BaseException) -> str:
    """Libraries append pages of context to a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
