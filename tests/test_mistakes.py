"""A user's mistake gets a message and an exit code. `run` fails on any traceback."""

import shutil

import click
import pytest
from builders import speech_dir
from commands import prepare, run

from recipe_guard.cli import cli


@pytest.mark.parametrize("content", ["[]", "{}", '{"format_version": "one"}', '{"id": '])
@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("splits.json", "decode"),
        ("limits.json", "train"),
        ("ledger/train.jsonl", "train"),
        ("ledger/test.jsonl", "decode"),
        ("references/test.jsonl", "decode"),
    ],
)
def test_a_file_that_holds_something_else_is_named(data, trained, tmp_path, file, command, content):
    (data / file).write_text(content)
    if command == "decode":
        shutil.copytree(trained, tmp_path / "exp")
    assert str(data / file) in run(command, "--data-dir", data, "--exp-dir", tmp_path / "exp", code=1).err


@pytest.mark.parametrize("file", ["splits.json", "limits.json", "ledger/test.jsonl", "references/test.jsonl"])
def test_preparing_again_brings_back_a_file_that_was_removed(tmp_path, file):
    data, sources = (
        tmp_path / "data",
        ("--train", speech_dir(tmp_path / "a", 4), "--test", speech_dir(tmp_path / "b", 2)),
    )
    prepare(data, *sources)
    before = (data / file).read_bytes()
    (data / file).unlink()
    prepare(data, *sources)
    assert (data / file).read_bytes() == before


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [("train", "--seed", 2**64), ("train", "--seed", -(2**63) - 1), ("bpe", "--vocab-size", 2**31)],
)
def test_a_number_too_large_for_a_library_is_bad_usage(data, command, flag, value):
    assert flag in run(command, "--data-dir", data, flag, value, code=2).err


def test_no_option_takes_a_number_that_is_not_finite():
    options = [option for command in cli.commands.values() for option in command.params]
    fractional = [o for o in options if isinstance(getattr(o.type, "_inner", o.type), click.types.FloatParamType)]
    assert len(fractional) > 10
    for option in fractional:
        for value in ("nan", "inf"):
            with pytest.raises(click.BadParameter):
                option.type.convert(value, option, None)
