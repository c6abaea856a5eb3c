"""All that release 0.1.0 offered is still there. Never regenerate its record: add one for a new release."""

import json
from pathlib import Path

import pytest
from commands import ROOT, run, script
from interface import SCRIPTS, accepts, arity_of, default_of, parameters_of, public_names, script_options

import recipe_guard
from recipe_guard.cli import cli

RELEASED = json.loads(Path(__file__).with_name("interface_0.1.0.json").read_text())
SWITCHES_NOW_AUTO = ("--use-fp16", "--use-bf16", "--allow-pipes", "--normalize-text")
MAY_NOW_REPEAT = {"--train"}
DEFAULT_MAY_BE_AUTO = (*SWITCHES_NOW_AUTO, "--beam-size", "--vocab-size")  # see CHANGELOG.md


@pytest.mark.parametrize("name", [name for name in RELEASED if name.startswith("recipe-guard")])
def test_a_command_takes_what_it_took(name):
    subcommand = name.partition(" ")[2]
    today, released = parameters_of(cli.commands[subcommand] if subcommand else cli), RELEASED[name]
    assert released.keys() - today.keys() == set()
    for flag, then in released.items():
        assert arity_of(today[flag]) == ("many" if flag in MAY_NOW_REPEAT else then["arity"]), flag
        assert [value for value in then["accepts"].split() if not accepts(today[flag], value)] == [], flag
        if flag not in DEFAULT_MAY_BE_AUTO:
            assert default_of(today[flag]) == then["default"], flag
    were_required = [today[flag] for flag, then in released.items() if then["required"]]
    assert [flag for flag, parameter in today.items() if parameter.required and parameter not in were_required] == []


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_has_its_options_and_their_defaults(name):
    today = script_options(ROOT / name)
    for flag, default in RELEASED[name].items():
        assert today.get(flag) in ((default, "auto") if flag in DEFAULT_MAY_BE_AUTO else (default,)), flag


@pytest.mark.parametrize("value", ["true", "false"])
@pytest.mark.parametrize("flag", SWITCHES_NOW_AUTO)
def test_run_sh_still_takes_true_and_false_for_those(tmp_path, flag, value):
    script("run.sh", "--stage", 9, "--stop-stage", 9, flag, value, cwd=tmp_path)


def test_every_public_name_can_be_called_as_it_was():
    today = public_names()
    assert RELEASED["python"].keys() - today.keys() == set()
    for name, then in RELEASED["python"].items():
        if then:
            now, count = today[name], len(then["positional"])
            assert now["positional"][:count] == then["positional"], name
            others = {*now["positional"][count:], *now["keyword"]}
            assert others >= set(then["keyword"]), name
            assert all("=" in added or added.startswith("*") for added in others - set(then["keyword"])), name


def test_the_version_and_the_short_help_flag():
    assert recipe_guard.__version__ in run("--version").out
    assert "--num-epochs" in run("train", "-h").out
