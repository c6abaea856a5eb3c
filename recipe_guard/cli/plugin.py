"""Running icefall's own scripts under the guards."""

import logging
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

from recipe_guard.cli import options
from recipe_guard.cli.options import COUNT, EXISTING_FILE, EXISTING_FOLDER
from recipe_guard.data.layout import DataDir
from recipe_guard.guards.policy import Policy
from recipe_guard.plugin.options import ExecOptions

log = logging.getLogger(__name__)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("script", type=EXISTING_FILE)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--dry-run", is_flag=True, help="Only say which guards would attach.")
@click.option("--train-cuts", type=EXISTING_FILE, multiple=True, help="Train on these instead. May be repeated.")
@click.option("--dev-cuts", type=EXISTING_FILE, multiple=True, help="Validate on these instead. May be repeated.")
@click.option("--test-cuts", type=EXISTING_FILE, help="Decode these instead.")
@click.option("--limits", type=EXISTING_FILE, help="A limits.json, in place of the recipe's duration filter.")
@options.backend
@options.on_bad_batch
@options.max_rejected
@options.max_failed_steps
@options.max_saved_mb
@options.memory_limit
@options.allow_missing
def execute(arguments: tuple[str, ...], dry_run: bool, **values: Any) -> None:
    """Run an unmodified icefall script under the guards. These options go before SCRIPT, and its own after it."""
    from recipe_guard.plugin import execute as plugin

    policy = Policy(**{name: values.pop(name) for name in Policy.__dataclass_fields__})
    if dry_run:
        click.echo(plugin.dry_run(ExecOptions(policy=policy, **values)))
    else:
        plugin.execute(ExecOptions(policy=policy, **values), arguments)


@click.command("icefall-train")
@click.argument("recipe", type=EXISTING_FOLDER)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@options.data_dir
@options.exp_dir
@options.automatic("--num-epochs", COUNT, "N", "auto is the recipe's own.")
@options.automatic("--max-duration", COUNT, "SECONDS", "auto is 200, or less for a small corpus.")
@click.option("--world-size", type=COUNT, default=1, help="Ranks to start on this machine, one for each GPU.")
@options.switch("--use-fp16", False, "Mixed precision with float16.")
@options.switch("--use-bf16", False, "Mixed precision with bfloat16.")
@click.option("--save-every-n", type=COUNT, default=2000, help="Steps between checkpoint-N.pt files.")
@click.option("--keep-last-k", type=COUNT, default=5, help="checkpoint-N.pt files to keep.")
@click.option("--seed", type=options.SEED, metavar="N", default=42, help="For the weights and the augmentation.")
@options.backend
@options.on_bad_batch
@options.max_rejected
@options.memory_limit
def icefall_train(recipe: Path, flags: tuple[str, ...], data_dir: Path, exp_dir: Path, **values: Any) -> None:
    """Train an icefall recipe on prepared data, or resume. FLAGS, after --, go to its train.py."""
    from recipe_guard.plugin.recipe import Recipe

    ours = _take(values, "backend", "on_bad_batch", "max_rejected", "memory_limit")
    settings = {_flag(name): value for name, value in values.items() if value is not False}
    command = _exec_command([*ours, *Recipe(recipe, DataDir(data_dir), exp_dir).training(settings, flags)])
    os.execv(command[0], command)


@click.command("icefall-decode")
@click.argument("recipe", type=EXISTING_FOLDER)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@options.data_dir
@options.exp_dir
@click.option("--decoding-method", "methods", multiple=True, help="May be repeated. [default: each head's greedy one]")
@click.option("--split", "splits", multiple=True, help="dev or a test set. May be repeated. [default: the test sets]")
@options.automatic("--epoch", click.IntRange(0), "N", "auto is the last.")
@options.automatic("--avg", COUNT, "N", "Epochs to average. auto is 1.")
@options.automatic("--max-duration", COUNT, "SECONDS", "auto is 200, or less for a small corpus.")
@click.option("--beam-size", type=COUNT, default=4, help="For the beam searches.")
@options.backend
@options.allow_missing
@options.check_options
def icefall_decode(
    recipe: Path,
    flags: tuple[str, ...],
    data_dir: Path,
    exp_dir: Path,
    methods: tuple[str, ...],
    splits: tuple[str, ...],
    check_options: bool,
    **values: Any,
) -> None:
    """Decode and score with an icefall recipe. The model's flags come from its checkpoint; FLAGS go after --."""
    from recipe_guard.plugin.recipe import Recipe

    if check_options:
        Recipe(recipe, DataDir(data_dir), exp_dir).scripts_for(methods)
        return

    from recipe_guard.decode.test_sets import choose_splits

    data, ours = DataDir(data_dir), _take(values, "backend", "allow_missing")
    settings = {_flag(name): value for name, value in values.items()}
    decodings = Recipe(recipe, data, exp_dir).decodings
    commands = [each for split in choose_splits(data, splits) for each in decodings(split, methods, settings, flags)]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that `run` ends its child
    codes = [subprocess.run(_exec_command([*ours, *each])).returncode for each in commands]
    sys.exit(2 if 2 in codes else int(any(codes)))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _take(values: dict[str, Any], *names: str) -> list[str]:
    return [f"{_flag(name)}={value}" for name in names if (value := values.pop(name)) is not None]


def _exec_command(arguments: list[str]) -> list[str]:
    log.info(f"Running: recipe-guard exec {shlex.join(arguments)}")
    return [sys.executable, "-P", "-m", "recipe_guard", "exec", *arguments]


COMMANDS = (execute, icefall_train, icefall_decode)
