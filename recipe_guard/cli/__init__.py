"""The `recipe-guard` command. Each subcommand imports what it needs only when it runs."""

import sys

import click

from recipe_guard.cli import audit, decoding, plugin, preparation, training
from recipe_guard.common.console import log_to_console
from recipe_guard.common.errors import exiting_on_errors
from recipe_guard.common.version import __version__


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
