"""Declaring an option once: as a field of the dataclass whose component uses it.

`@takes(TheClass)` gives a command a flag for each field. A line in run.sh or prepare.sh then offers it there.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, NoReturn

import click

from recipe_guard.common.errors import UsageError
from recipe_guard.common.feasibility import HEADS

FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


class Number(click.FloatRange):
    """click lets NaN and infinity through any range."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class OrAuto(click.ParamType):  # type: ignore[type-arg]  # generic only in recent click
    """A value, or `auto`, which becomes None."""

    def __init__(self, inner: Any, name: str) -> None:
        self._inner, self.name = inner, f"{name}|auto"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return None if value == "auto" else self._inner.convert(value, param, ctx)


class Bounded(click.IntRange):
    """For bounds too wide to be worth showing in --help."""

    def _describe_range(self) -> str:
        return ""

    def fail(self, message: str, param: click.Parameter | None = None, ctx: click.Context | None = None) -> NoReturn:
        super().fail(f"It must be a whole number from {self.min} to {self.max}.", param, ctx)


POSITIVE = Number(0, min_open=True)
NOT_NEGATIVE = Number(0)
COUNT = click.IntRange(1)
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def option(value: Any, kind: Any, help: str, /, harmless: bool = False, **for_click: Any) -> Any:
    """`value` is the default, and a tuple if the flag may be repeated. `flag=` replaces the field's name.

    An option is `harmless` if a finished result is as good under any value of it.
    """
    usual = {"type": kind, "help": help, "default": value, "multiple": isinstance(value, tuple)}
    return field(default=value, metadata={"harmless": harmless, "click": usual | for_click})


def switch(value: bool, help: str, harmless: bool = False) -> Any:
    """A Kaldi-style boolean: `--name true`."""
    return option(value, bool, help, harmless, default=str(value).lower(), metavar="true|false")


def automatic(kind: Any, metavar: str, help: str, harmless: bool = False) -> Any:
    """None stands for `auto`."""
    return option(None, OrAuto(kind, metavar), help, harmless, default="auto")


def check_values(options: Any) -> None:
    """For `__post_init__`: hold a caller in Python to the ranges and choices of the command line."""
    for each in fields(options):
        declared, value = each.metadata.get("click"), getattr(options, each.name)
        if not declared or "callback" in declared or (value is None and each.default is None):
            continue
        kind = click.types.convert_type(declared["type"])
        try:
            converted = tuple(map(kind, value)) if declared["multiple"] else kind(str(value))
        except click.BadParameter as error:
            raise UsageError(f"Invalid value for {each.name}: {error.message}") from None
        object.__setattr__(options, each.name, converted)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag(name: str, declared: Field[Any]) -> Decorator:
    """For an option that is one command's alone, and needs no class."""
    for_click = dict(declared.metadata["click"])
    return click.option(for_click.pop("flag", flag_of(name)), name, **for_click)


def takes(options: Any, *only: str) -> Decorator:
    """Pass the command an instance, ahead of those of later decorators. With `only`, pass those fields by name."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_instance(*instances: Any, **values: Any) -> Any:
            instance = _built(options, values)
            return command(*instances, instance, **values)

        decorated = command if only else with_instance
        for each in reversed([each for each in _flag_fields(options) if not only or each.name in only]):
            decorated = flag(each.name, each)(decorated)
        return decorated

    return decorate


def as_flags(options: Any) -> Iterator[str]:
    """For another command that takes the same options."""
    for each in fields(options):
        if is_dataclass(value := getattr(options, each.name)):
            yield from as_flags(value)
        elif value is not None:
            yield from (f"{flag_of(each.name)}={one}" for one in (value if isinstance(value, tuple) else [value]))


def _flag_fields(options: Any) -> Iterator[Field[Any]]:
    for each in fields(options):
        yield from _flag_fields(each.type) if is_dataclass(each.type) else [each]


def _built(options: Any, values: dict[str, Any]) -> Any:
    own = {f.name: _built(f.type, values) if is_dataclass(f.type) else values.pop(f.name) for f in fields(options)}
    return options(**own)


@dataclass(frozen=True)
class Folders:
    data_dir: Path = option(Path("data"), FOLDER, "The prepared data.", harmless=True, default="data")
    exp_dir: Path = option(Path("exp"), FOLDER, "Checkpoints, logs and results.", harmless=True, default="exp")


def backend_option() -> Any:
    return option("auto", click.Choice(["auto", "k2", "builtin"]), "auto uses k2 if it imports.", harmless=True)


def heads_option() -> Any:
    chosen = {"flag": "--model", "default": "both", "multiple": False, "callback": lambda _, __, name: HEADS[name]}
    return option(HEADS["both"], click.Choice(list(HEADS)), "The heads in use.", False, **chosen)


check_options = click.option("--check-options", is_flag=True, hidden=True)  # run.sh does, before it prepares
