"""Running a trained model over sets that have transcripts: the test sets, new ones, and the training set."""

import logging
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from recipe_guard.cli.preparation import Jobs
from recipe_guard.cli.training import exec_command
from recipe_guard.common.console import plural
from recipe_guard.common.errors import UsageError
from recipe_guard.common.options import (
    COUNT,
    EXISTING,
    EXISTING_FOLDER,
    Folders,
    as_flags,
    automatic,
    check_options,
    flag,
    switch,
    takes,
)
from recipe_guard.data.layout import DataDir
from recipe_guard.data.options import ImportForModelOptions
from recipe_guard.decode.options import (
    METHODS,
    DecodeOptions,
    GuidanceOptions,
    ModelOptions,
    SearchOptions,
    UnsupportedModel,
)
from recipe_guard.runtime.watchdog import WatchOptions
from recipe_guard.scoring.options import CoverageOptions

log = logging.getLogger(__name__)

_OUR_METHODS = (*METHODS, "all")

splits_option = click.option(
    "--split", "splits", multiple=True, help="dev or a test set. May be repeated. [default: the test sets]"
)
_methods_option = click.option(
    "--decoding-method",
    "methods",
    metavar=f"[{'|'.join(_OUR_METHODS)}]",
    multiple=True,
    help="May be repeated. [default: each head's greedy search. A large set, --lm and --hotwords add beam searches]",
)


def _takes_decode_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command gets the fields of `DecodeOptions`: three instances in their order, and the rest by name."""
    workers = click.option(
        "--world-size", type=COUNT, default=1, help="Worker processes, spread over the GPUs. torchrun sets its own."
    )
    watching = takes(WatchOptions, "stall_timeout", "max_restarts")
    by_name = (_methods_option, workers, watching, takes(CoverageOptions, "allow_missing"))
    for decorator in reversed([takes(ModelOptions), takes(SearchOptions), takes(GuidanceOptions), *by_name]):
        command = decorator(command)
    return command


@click.command()
@takes(Folders)
@_takes_decode_options
@splits_option
@check_options
def decode(folders: Folders, /, *instances: Any, splits: Sequence[str], check_options: bool, **rest: Any) -> None:
    """Decode and score the test sets. The same command resumes an interrupted run.

    With --icefall-recipe, a model or a --decoding-method that recipe-guard lacks is left to the recipe's scripts.
    """
    _decode(folders, DecodeOptions(*instances, **rest), splits, check_options)


def _decode(folders: Folders, options: DecodeOptions, splits: Sequence[str], only_check: bool) -> None:
    options.guiding.check_methods(options.methods)
    ours = tuple(method for method in options.methods if method in _OUR_METHODS)
    theirs = tuple(method for method in options.methods if method not in ours)
    if theirs and options.model.icefall_recipe:
        _decode_by_scripts(folders, replace(options, methods=theirs), splits, (), only_check)
    else:
        _require_ours(theirs)
    if only_check or (theirs and not ours):
        return
    from recipe_guard.deploy.evaluation import decode_prepared

    try:
        decode_prepared(folders, replace(options, methods=ours), splits)
    except UnsupportedModel as error:
        if options.guiding.is_wanted or not options.model.icefall_recipe:
            raise
        log.info(f"The recipe's own scripts decode, since {error.reason}.")
        _decode_by_scripts(folders, replace(options, methods=ours), splits, (), only_check)


def _require_ours(methods: Sequence[str]) -> None:
    if unknown := [method for method in methods if method not in _OUR_METHODS]:
        raise UsageError(f"--decoding-method {unknown[0]!r} is not one of {', '.join(_OUR_METHODS)}.")


@click.command("icefall-decode", short_help="Decode and score with an icefall recipe's own scripts.")
@click.argument("recipe", type=EXISTING_FOLDER)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@takes(Folders)
@takes(GuidanceOptions)
@click.option("--decoding-method", "methods", multiple=True, help="May be repeated. [default: each head's greedy one]")
@splits_option
@takes(ModelOptions, "epoch", "avg")
@takes(SearchOptions, "beam_size", "backend", "max_duration")
@takes(CoverageOptions, "allow_missing")
@check_options
def icefall_decode(
    folders: Folders, guiding: GuidanceOptions, recipe: Path, flags: Sequence[str], check_options: bool, **rest: Any
) -> None:
    """Decode and score with an icefall recipe's own scripts. The model's flags come from its checkpoint.

    FLAGS go after --. The scripts cannot use --lm or --hotwords, so with either this is `recipe-guard decode`.
    """
    model, splits = ModelOptions(rest.pop("epoch"), rest.pop("avg"), icefall_recipe=recipe), rest.pop("splits")
    search = SearchOptions(**{name: rest.pop(name) for name in ("beam_size", "backend", "max_duration")})
    options = DecodeOptions(model, search, guiding, **rest)
    if not guiding.is_wanted:
        _decode_by_scripts(folders, options, splits, flags, check_options)
    elif flags:
        raise UsageError("FLAGS after -- go to the recipe's own searches, which cannot use --lm or --hotwords.")
    else:
        _decode(folders, options, splits, check_options)


def _decode_by_scripts(
    folders: Folders, options: DecodeOptions, splits: Sequence[str], flags: Sequence[str], only_check: bool
) -> None:
    from recipe_guard.plugin.recipe import Recipe

    assert options.model.icefall_recipe
    recipe, model, search = Recipe(options.model.icefall_recipe, folders), options.model, options.search
    recipe.scripts_for(options.methods)
    if only_check:
        return
    its = {"epoch": model.epoch, "avg": model.avg, "beam_size": search.beam_size, "max_duration": search.max_duration}
    ours = [f"--backend={search.backend}", f"--allow-missing={options.allow_missing}"]
    ours += as_flags(WatchOptions(stall_timeout=options.stall_timeout, max_restarts=options.max_restarts))
    commands = list(recipe.decodings(splits, options.methods, its, flags))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that `run` ends its child
    if any(codes := [subprocess.run(exec_command([*ours, *each])).returncode for each in commands]):
        sys.exit(2 if 2 in codes else 1)


@click.command(short_help="Score a trained model on new test sets.")
@click.option("--test", type=EXISTING, multiple=True, required=True, help="In any of the known forms. More may follow.")
@click.argument("more", type=EXISTING, nargs=-1, metavar="[SRC]...")
@click.option("--dev", type=EXISTING, help="A set to tune the weights of --lm on. [default: the prepared dev set]")
@flag("stress", switch(False, "Score each set again quieter, in noise, in rooms and through a telephone's band."))
@takes(Folders)
@takes(ImportForModelOptions)
@takes(Jobs, "nj")
@_takes_decode_options
def evaluate(
    folders: Folders,
    reading: ImportForModelOptions,
    /,
    *instances: Any,
    test: tuple[Path, ...],
    more: tuple[Path, ...],
    dev: Path | None,
    nj: int,
    stress: bool,
    **rest: Any,
) -> None:
    """Import, decode and score new test sets, into EXP/decode/NAME/. The prepared data is left as it is."""
    _require_ours(rest["methods"])
    from recipe_guard.deploy import evaluation

    evaluation.evaluate(folders, DecodeOptions(*instances, **rest), reading, test + more, dev, nj, stress)


@click.command(short_help="List the training transcripts that the model fits worst.")
@takes(Folders)
@flag("top", automatic(COUNT, "N", "How many to list: 1%, or 30 of a small corpus, and all that stand out."))
@takes(SearchOptions, "max_duration", "backend")
@takes(ModelOptions, "icefall_recipe")
@takes(WatchOptions, "stall_timeout")
def suspects(folders: Folders, max_duration: float | None, backend: str, **rest: Any) -> None:
    """List the training transcripts that the model fits worst, in a file that --exclude accepts."""
    from recipe_guard.suspects.ranking import rank_suspects

    with DataDir(folders.data_dir).in_use():
        ranking = rank_suspects(folders, SearchOptions(backend=backend, max_duration=max_duration), **rest)
    click.echo(
        f"Of {plural(ranking.ranked, 'training transcript')}, the model doubts {ranking.standing_out or 'none'}. "
        f"The {len(ranking.suspects):,} that it fits worst are in {folders.exp_dir / ranking.list_name}.\n"
        "These are a model's suspicions, not verdicts. Listen, then fix them or give their lines to --exclude, "
        "and train again in a new --exp-dir."
    )


COMMANDS = (decode, icefall_decode, evaluate, suspects)
