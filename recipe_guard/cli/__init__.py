"""The `recipe-guard` command. Each subcommand imports what it needs only when it runs."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from recipe_guard import __version__
from recipe_guard.cli import audit, decoding, plugin, preparation, training
from recipe_guard.console import log_to_console
from recipe_guard.errors import RecipeError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(__version__)
def cli() -> None:
    """Prepare data, train a speech recogniser and score it, with every utterance accounted for."""


for _module in (preparation, training, decoding, plugin, audit):
    for _command in _module.COMMANDS:
        cli.add_command(_command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # transcripts come in any script, whatever the locale
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    log_to_console()
    with exiting_on_errors():
        cli(prog_name="recipe-guard")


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
        if not error.filename:
            raise
        _fail(f"{error.filename}: {error.strerror}.")


def _fail(message: str, exit_code: int = 1) -> None:
    click.echo(f"Error: {message}", err=True)
    sys.exit(exit_code)
