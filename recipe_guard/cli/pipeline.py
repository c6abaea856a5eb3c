"""prepare.sh and run.sh as commands. A wheel carries the scripts, so the stages are written only there."""

import os
import sys
from pathlib import Path

import click

_PACKAGE = Path(__file__).parents[1]


class _ScriptCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """The script parses them, `--` and `--help` too."""
        folder = _PACKAGE / "scripts" if (_PACKAGE / "scripts").is_dir() else _PACKAGE.parent
        environment = os.environ | {"RECIPE_GUARD_PYTHON": sys.executable}
        os.execvpe("bash", ["bash", str(folder / f"{self.name}.sh"), *args], environment)


COMMANDS = (
    _ScriptCommand("prepare", help="Prepare data for training: every stage of prepare.sh."),
    _ScriptCommand("run", help="From data to an error rate and a report: every stage of run.sh."),
)
