"""Training our Conformer or an icefall recipe, and looking into the batches that a run saved."""

import logging
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import click

from recipe_guard.common.options import EXISTING_FILE, EXISTING_FOLDER, Folders, as_flags, check_options, takes
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.guards.options import RunOptions
from recipe_guard.loading.augmentation.options import AugmentOptions
from recipe_guard.plugin.options import ExecOptions, PluginOptions
from recipe_guard.runtime.supervisor import is_a_rank, supervise, watched
from recipe_guard.train.options import TrainOptions

log = logging.getLogger(__name__)


@click.command()
@takes(TrainOptions)
@check_options
def train(options: TrainOptions, check_options: bool) -> None:
    """Train a Conformer. The same command resumes an interrupted run."""
    if check_options:
        return
    supervise(options)
    if options.world_size > 1 and not is_a_rank():
        from recipe_guard.runtime.torchrun import launch

        launch(options.world_size, sys.argv[1:])
        return
    with watched(int(os.environ["RANK"]) if is_a_rank() else 0, options.exp_dir):
        from recipe_guard.data.layout import DataDir
        from recipe_guard.train import loop

        with DataDir(options.data_dir).in_use():
            loop.train(options)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("script", type=EXISTING_FILE)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--dry-run", is_flag=True, help="Only say which guards would attach.")
@takes(ExecOptions)
def execute(options: ExecOptions, script: Path, arguments: tuple[str, ...], dry_run: bool) -> None:
    """Run an unmodified icefall script under the guards. These options go before SCRIPT, and its own after it."""
    if not dry_run:
        supervise(options)
    from recipe_guard.plugin import execute as plugin

    if dry_run:
        click.echo(plugin.dry_run(script, options))
    else:
        plugin.execute(script, options, arguments)


@click.command("icefall-train")
@click.argument("recipe", type=EXISTING_FOLDER)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@takes(Folders)
@takes(RunOptions)
@takes(PluginOptions)
@takes(Finetuning)
@takes(AugmentOptions)
@check_options
def icefall_train(
    folders: Folders,
    its: RunOptions,
    ours: PluginOptions,
    finetuning: Finetuning,
    augmenting: AugmentOptions,
    recipe: Path,
    flags: tuple[str, ...],
    check_options: bool,
) -> None:
    """Train an icefall recipe on prepared data, or resume. FLAGS, after --, go to its train.py."""
    from recipe_guard.plugin.recipe import Recipe

    if finetuning.is_wav2vec2:
        raise click.UsageError("--finetune-from names a model of wav2vec2's kind. Leave out --icefall-recipe.")
    if check_options:
        Recipe(recipe, folders).check_training_flags(flags)
        return
    ours = replace(ours, accelerate=ours.accelerate is not False)  # only `exec` promises a stock run's bits
    command = Recipe(recipe, folders).training(
        its, finetuning, augmenting, flags, lambda rest: exec_command([*as_flags(ours), *rest])
    )
    os.execv(command[0], command)


def exec_command(arguments: list[str]) -> list[str]:
    log.info(f"Running: recipe-guard exec {shlex.join(arguments)}")
    return [sys.executable, "-P", "-m", "recipe_guard", "exec", *arguments]


@click.command()
@click.argument("file", type=EXISTING_FILE)
def inspect(file: Path) -> None:
    """Show a saved batch, ours or icefall's. The guilty utterances are marked."""
    from recipe_guard.guards.event_log import describe_batch

    click.echo(describe_batch(file))


@click.command()
@click.argument("file", type=EXISTING_FILE)
@click.option("--exp-dir", type=EXISTING_FOLDER, help="Whose latest checkpoint to use. [default: FILE's]")
@takes(TrainOptions, "backend")
def replay(file: Path, exp_dir: Path | None, backend: str) -> None:
    """Run a saved batch again and find the guilty utterances. Exits 1 if it still fails."""
    from recipe_guard.train.replay import replay_batch

    findings = replay_batch(file, exp_dir or file.resolve().parent.parent.parent, backend)
    click.echo("\n".join(findings) or "The batch runs forward and backward without a fault.")
    sys.exit(1 if findings else 0)


COMMANDS = (train, execute, icefall_train, inspect, replay)
