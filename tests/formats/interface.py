"""Describing what users depend on: commands, flags, the scripts' options, and public names.

To record a release, with that release on PYTHONPATH: `python interface.py CHECKOUT > interface_VERSION.json`.
"""

import builtins
import dataclasses
import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import click

SCRIPTS = ("prepare.sh", "run.sh")
PUBLIC_MODULES = ("recipe_guard", "recipe_guard.losses.builtin")
_PATHS = {"FILE": __file__, "FOLDER": str(Path(__file__).parent)}
_USUAL_VALUES = ("auto", "true", "false", "-1", "0", "0.5", "1", "5000", *_PATHS)


def parameters_of(command):
    """Options under each of their spellings, and arguments under their position."""
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    by_position = {f"argument {number}": argument for number, argument in enumerate(arguments, 1)}
    return by_position | {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}


def accepts(parameter, value):
    try:
        parameter.type.convert(_PATHS.get(value, value), parameter, None)
    except click.BadParameter:
        return False
    return True


def arity_of(parameter):
    if getattr(parameter, "is_flag", False):
        return "no value"
    return "many" if parameter.multiple or parameter.nargs == -1 else str(parameter.nargs)


def default_of(parameter):
    """As the command gets it, so that "false" and False are the same."""
    default = parameter.to_info_dict()["default"]
    if callable(default):
        return "computed"
    if default is None or default == ():
        return None
    value = parameter.type.convert(default, parameter, None)
    return value if isinstance(value, bool | int | float | None) else str(value)


def describe_parameter(parameter):
    metavar = parameter.make_metavar(click.Context(click.Command("any")))
    choices = re.findall(r"[\w-]+", metavar) if "|" in metavar else []
    return {
        "arity": arity_of(parameter),
        "required": parameter.required,
        "default": default_of(parameter),
        "accepts": " ".join(value for value in dict.fromkeys([*choices, *_USUAL_VALUES]) if accepts(parameter, value)),
    }


def script_options(path):
    """Each option's default, from lines such as `  --stage 0      The first stage to run`."""
    shown = subprocess.run([path, "--help"], capture_output=True, text=True, check=True).stdout
    return dict(re.findall(r"^  (--[\w-]+) (\S*)", shown, re.MULTILINE))


def signature_of(function):
    """Each parameter as it is written, without its annotation."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return {
        "positional": [str(each) for each in parameters if each.kind < each.KEYWORD_ONLY],
        "keyword": [str(each) for each in parameters if each.kind >= each.KEYWORD_ONLY],
    }


def public_names():
    """The signature of each public function, class and method. What cannot be called has None."""
    names = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            names |= _with_members(f"{module.__name__}.{name}", getattr(module, name))
    return names


def _with_members(name, value):
    if not inspect.isclass(value):
        return {name: signature_of(value) if callable(value) else None}
    if issubclass(value, BaseException):
        return {f"{name}({base.__name__})": None for base in value.__mro__ if base.__name__ in vars(builtins)}
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    methods = inspect.getmembers(value, inspect.isfunction)
    return (
        {name: signature_of(value)}
        | {f"{name}.{field}": None for field in fields}
        | {f"{name}.{key}": signature_of(method) for key, method in methods if key[0] != "_" or key == "__getitem__"}
    )


def _as_lines(record, depth):
    """JSON with one flag or name to a line."""
    if depth == 0:
        return json.dumps(record)
    return (
        "{\n" + ",\n".join(f"{json.dumps(key)}: {_as_lines(each, depth - 1)}" for key, each in record.items()) + "\n}"
    )


if __name__ == "__main__":
    from recipe_guard.cli import cli

    commands = {"recipe-guard": cli} | {f"recipe-guard {name}": command for name, command in cli.commands.items()}
    record = {
        name: {flag: describe_parameter(parameter) for flag, parameter in parameters_of(command).items()}
        for name, command in commands.items()
    }
    record |= {name: script_options(Path(sys.argv[1], name)) for name in SCRIPTS}
    print(_as_lines(record | {"python": public_names()}, depth=2))
