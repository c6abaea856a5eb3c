"""A script's flags, read from its source: importing it takes seconds, and can be done only once in a process."""

import argparse
import ast
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from recipe_guard.plugin.script.patching import parse

Flags = dict[str, Any]  # values by flag, such as {"--num-epochs": 30}

_TRAINED_IN = ("--context-size", "--num-decoder-layers")  # model flags that scripts declare apart from the rest


def declared_flags(file: Path, function: str | None = None) -> Flags:
    """With their defaults, or None where that is no plain value."""
    scopes = [node for node in parse(file).body if function in (None, getattr(node, "name", ""))]
    calls = [node for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.Call)]
    return {
        str(name.value): next((getattr(k.value, "value", None) for k in call.keywords if k.arg == "default"), None)
        for call in calls
        if ast.unparse(call.func).endswith(".add_argument")
        for name in call.args
        if isinstance(name, ast.Constant)
    }


def flags_of(script: Path) -> Flags:
    """Its own, and its data module's."""
    files = [*script.resolve().parent.glob("*data*module*.py"), script]
    return {flag: default for file in files if file.exists() for flag, default in declared_flags(file).items()}


def model_flags(script: Path, trained: Mapping[str, Any]) -> Flags:
    """Those of a training script that shape its model, with the values that a checkpoint has for them."""
    flags = [*sorted(declared_flags(script, "add_model_arguments")), *_TRAINED_IN]
    values = {flag: trained.get(flag[2:].replace("-", "_")) for flag in flags}
    return {flag: value for flag, value in values.items() if isinstance(value, str | int | float)}


def mentions(script: Path, name: str) -> bool:
    return name.encode() in script.read_bytes()


def take(flag: str, arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """The flag's value, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", nargs="?")
    parsed, rest = parser.parse_known_args(arguments)
    return parsed.value, rest


def value_in(arguments: Sequence[str], flag: str) -> str | None:
    return take(flag, arguments)[0]


def spell(values: Mapping[str, Any], known: Iterable[str] | None = None) -> list[str]:
    return [
        f"{flag}={each}"
        for flag, value in values.items()
        if known is None or flag in known
        for each in (value if isinstance(value, list) else [value])
    ]
