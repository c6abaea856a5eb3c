"""Making sure that an option for a stage that is skipped says what that stage was really run with."""

import logging
from pathlib import Path
from typing import Any

import click

from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import digest, read_json, write_json
from recipe_guard.common.options import FOLDER
from recipe_guard.data.layout import DataDir
from recipe_guard.data.sources.fingerprint import source_fingerprint
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.provenance import recorded

log = logging.getLogger(__name__)

_HARMLESS = {"data_dir", "nj", "executor", "stall_timeout", "allow_pipes"}
_HARMLESS |= {"max_rejected", "heads", "shar"}  # training applies these again


def record_options(data: DataDir) -> None:
    """Of the preparation command that has just succeeded."""
    context = click.get_current_context()
    options = {name: _comparable(name, value) for name, value in context.params.items() if name not in _HARMLESS}
    if context.command.name != "limits":
        options.pop("exclude", None)  # the stages before only excuse those ids
    if not (path := data.options_of(str(context.command.name))).exists() or read_json(path) != options:
        write_json(path, options)  # a stage with nothing to do changes no file


@click.command("check-skipped", hidden=True)
@click.argument("names", nargs=-1)
@click.option("--given", nargs=2, multiple=True)
@click.option("--data-dir", type=FOLDER, default="data")
@click.option("--exp-dir", type=FOLDER, default="exp")
@click.pass_context
def check_skipped(
    context: click.Context, names: tuple[str, ...], given: tuple[tuple[str, str], ...], data_dir: Path, exp_dir: Path
) -> None:
    commands, changes = context.find_root().command.commands, []  # type: ignore[attr-defined]
    for name in names:
        if not (asked := _parsed(commands[name], given, context)):
            continue
        if name == "train":
            changes += [f"{exp_dir} was trained {change}" for change in _other_training(exp_dir, asked, commands)]
        elif (path := DataDir(data_dir).options_of(name)).exists():
            before, flags = read_json(path), {each.name: each.opts[0] for each in commands[name].params}
            changed = [key for key, value in asked.items() if key in before and before[key] != _comparable(key, value)]
            changes += [f"{data_dir} was prepared with another {flags[key]}" for key in changed]
        elif data_dir.exists() and name == "import":
            log.warning(f"{data_dir} has no record of its sources. It is used as it is, whatever is named now.")
    if changes:
        raise UsageError(
            f"{'; '.join(dict.fromkeys(changes))}. --stage skips the work that would change that. Start at an earlier "
            "stage, or leave the option out."
        )


def _other_training(exp_dir: Path, asked: dict[str, Any], commands: dict[str, click.Command]) -> list[str]:
    """An option that decoding takes too, such as --max-duration, is meant for decoding."""
    for_decoding, trained = {each.name for each in commands["decode"].params}, Experiment(exp_dir).provenance()
    options = {name: recorded(value) for name, value in asked.items() if value is not None and name not in for_decoding}
    if base := asked.get("finetune_from"):
        finetuning = Finetuning(base, bool(trained.base and trained.base["new_tokenizer"]))
        if not trained.started_from(finetuning.base(exp_dir) or {}):
            return ["with another --finetune-from"]
    return trained.other_options(options)


def _parsed(command: click.Command, given: tuple[tuple[str, str], ...], context: click.Context) -> dict[str, Any]:
    parsed = {}
    for parameter in command.params:
        if parameter.name not in _HARMLESS and (values := [value for flag, value in given if flag in parameter.opts]):
            try:
                parsed[str(parameter.name)] = parameter.process_value(
                    context, values if parameter.multiple else values[-1]
                )
            except click.BadParameter as error:  # the sources may lie on another machine
                log.warning(
                    f"{parameter.opts[0]} is for a stage that is skipped, and cannot be checked: {error.message}"
                )
    return parsed


def _comparable(name: str, value: Any) -> Any:
    """A file or folder goes by what it lists, so that it may be moved."""
    if isinstance(value, tuple):
        values = [_comparable(name, each) for each in value]
        return values[0] if name == "train" and len(values) == 1 else values  # as when it could not be repeated
    if isinstance(value, frozenset):
        return digest(sorted(value))
    if not isinstance(value, Path):
        return value
    if name == "audio_root":
        return str(value.resolve())
    return source_fingerprint(value)


COMMANDS = (check_skipped,)
