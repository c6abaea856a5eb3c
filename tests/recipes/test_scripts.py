"""prepare.sh, run.sh and the recipes, from another directory."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import WORDS, ledger, score, speak, speech_dir, verdicts, wav
from commands import ROOT, SHARED, prepare, run, script, wait_until

from recipe_guard.cli import cli
from recipe_guard.common.files import read_json


@pytest.mark.slow
def test_the_demo_then_a_users_own_data(tmp_path):
    # This early, the WER swings from one epoch to the next. That of their average does not.
    done = script("run.sh", "--num-epochs", 5, "--avg", 3, cwd=tmp_path)
    data, exp = tmp_path / "data", tmp_path / "exp"
    planted = {name for split in ("train", "dev") for name in ledger(data, split) if name.startswith("planted")}
    assert set(verdicts(data) | verdicts(data, "dev")) == planted
    assert len(planted) == 9
    assert all(name in done.out for name in planted)
    for method in ("greedy_search", "ctc-greedy-search"):
        assert f"test, {method}: %WER" in done.out
        assert score(exp, method)["decoded"] == 60
        assert score(exp, method)["wer"] < 30

    own = (
        "--train",
        speech_dir(tmp_path / "my corpus/train", 8),
        "--test",
        speech_dir(tmp_path / "a", 2),
        "--test",
        "a",
    )
    done = script(
        "run.sh", *own, "--model=ctc", "--decoding-method", "ctc-decoding", "--", "--num-epochs", 1, cwd=tmp_path
    )
    assert sorted(str(path.parent.relative_to(exp)) for path in exp.rglob("score.json")) == [
        "decode/a/ctc-decoding",
        "decode/test/ctc-decoding",
    ]
    assert (tmp_path / "exp.demo/epoch-5.pt").exists()
    assert "which the demo would replace" in script("run.sh", cwd=tmp_path, code=2).err
    assert "a, ctc-decoding: %WER" in script("run.sh", "--stage", 3, cwd=tmp_path).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run.sh --bogus 1", "unknown option --bogus"),
        ("run.sh --stage 2 --root x", "unknown option --root"),
        ("prepare.sh --exp-dir x", "unknown option --exp-dir"),
        ("run.sh --train --dev x", "--train needs a value"),
        ("run.sh --train=a --dev=a --dev=b", "--dev takes one value"),
        ("prepare.sh --vocab-size=30 --vocab_size=40", "--vocab_size takes one value"),
        ("run.sh --stage 1 -- --base-lr=0.1 --base-lr 0.2", "--base-lr takes one value"),
        ("run.sh stray", "expected an option"),
        ("run.sh --use-fp16 yes", "must be true or false"),
        ("run.sh --stage one", "whole numbers"),
        ("run.sh --decoding-method greedy", "'greedy' is not one of"),
        ("run.sh --icefall-recipe nowhere", "has no train.py"),
        ("run.sh --recipe timit", "no recipe 'timit'"),
        ("run.sh --test x", "name the training data"),
        ("run.sh --train nowhere", "does not exist"),
        ("run.sh --recipe custom", "my_corpus/train"),
        ("run.sh --stage 1 --size huge", "'huge' is not one of"),
        ("local/setup.sh --k2-wheel", "needs a URL or a path"),
        ("local/setup.sh --k2-wheel nowhere.whl", "there is no file"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(tmp_path, arguments, message):
    assert message in script(*arguments.split(), cwd=tmp_path, code=2).err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["run.sh", "prepare.sh"])
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("num_epoch=2 # num_epoch", "sets num_epoch, which is not an option"),
        ("NUM_EPOCHS=2", "sets NUM_EPOCHS, which is not an option"),
        ("train_flag=(--base-lr 1)", "sets train_flag, which is not an option"),
        ("shar=yes", "shar must be true or false"),
        ("dev=(a b)", "dev takes one value"),
        ("top=nowhere; dev=$top/dev; export MY_SETTING=1; num_epochs=2", "nowhere/dev' does not exist"),
    ],
)
def test_no_setting_of_a_recipe_is_ignored(tmp_path, name, setting, message):
    (tmp_path / "recipe.sh").write_text(f"train={tmp_path}\n{setting}\n")
    assert message in script(name, "--recipe", "recipe.sh", "--stop-stage", 0, cwd=tmp_path, code=2).err


@pytest.mark.parametrize("typed", ["--seed 1 -- --base-lr 0.1", "-- --base-lr=0.1 --seed 1"])
def test_the_command_line_wins_over_a_recipes_train_flags(tmp_path, typed):
    (tmp_path / "recipe.sh").write_text("train=nowhere\ntrain_flags=(--base-lr bad --seed=bad --dropout 7)\n")
    assert "'--dropout'" in script("run.sh", "--recipe", "recipe.sh", *typed.split(), cwd=tmp_path, code=2).err


def test_the_scripts_and_the_commands_have_the_same_defaults(tmp_path):
    shown = dict(re.findall(r"^  (--\S+) (\S+)", script("run.sh", "--help", cwd=tmp_path).out, re.MULTILINE))
    stages = [
        command for name, command in cli.commands.items() if name not in ("evaluate", "segment", "label", "score")
    ]
    options = [p for command in stages for p in command.params if p.opts[0] in shown]
    assert len({option.opts[0] for option in options}) > 30
    # A bare `exec` trains a script as it is written. `icefall-train` hands it the flag.
    options.remove(next(p for p in cli.commands["exec"].params if p.opts[0] == "--augment"))
    for option in (option for option in options if isinstance(option.default, str | int | float)):
        ours = shown[option.opts[0]]
        assert str(option.default) in (ours, f"{ours}.0"), option.opts


@pytest.mark.needs("git")
@pytest.mark.slow
def test_a_killed_stage_gets_a_report_but_a_run_under_way_keeps_its_own(prepared, tmp_path):
    flags, report = ("--stage", 1, "--data-dir", prepared, "--num-epochs", 1000), tmp_path / "exp/report.html"
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [ROOT / "run.sh", *map(str, flags)]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | path, stderr=subprocess.DEVNULL) as driver:
        wait_until((tmp_path / "exp/epoch-1.pt").exists)
        try:
            assert "its report is left as it is" in script("run.sh", *flags, cwd=tmp_path, code=1).err
            assert not report.exists()
        finally:
            (trainer,) = Path(f"/proc/{driver.pid}/task/{driver.pid}/children").read_text().split()
            os.kill(int(trainer), signal.SIGKILL)
    assert driver.returncode == 137
    assert "it was killed" in report.read_text()


@pytest.mark.slow
def test_an4_from_a_checkout(tmp_path):
    corpus = tmp_path / "an4"
    (corpus / "etc").mkdir(parents=True)
    for part, speakers, form in (("train", 8, "<s> GO LEFT </s> ({})\n"), ("test", 2, "GO LEFT ({})\n")):
        names = [f"{part}_clstk/s{n}/an{n}-{part}-b" for n in range(speakers)]
        (corpus / f"etc/an4_{part}.fileids").write_text("\n".join(names))
        (corpus / f"etc/an4_{part}.transcription").write_text("".join(form.format(n.split("/")[2]) for n in names))
        for name in names:
            wav(corpus / f"wav/{name}.wav")
    script("prepare.sh", "--recipe", "an4", "--corpus-dir", "an4", "--stop-stage", 0, cwd=tmp_path)
    assert [len(ledger(tmp_path / "data", split)) for split in ("train", "dev", "test")] == [7, 1, 2]
    assert (tmp_path / "data/corpus/an4/dev/text").read_text() == "an6-train-b GO LEFT\n"

    # Without --corpus-dir it clones. Here git is told that the repository is the folder above.
    git = ["git", "-C", corpus, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add"]):
        subprocess.run([*git, *command], check=True)
    redirect = {"COUNT": "1", "KEY_0": f"url.file://{corpus}.insteadOf", "VALUE_0": "https://github.com/cmusphinx/an4"}
    run("corpus", "an4", "cloned", cwd=tmp_path, env={f"GIT_CONFIG_{key}": value for key, value in redirect.items()})
    assert f"{tmp_path}/download/an4/wav/" in (tmp_path / "cloned/test/wav.scp").read_text()


@pytest.mark.slow
def test_librispeech_on_a_miniature_corpus(tmp_path):
    parts = [
        "train-clean-100",
        "train-clean-360",
        "train-other-500",
        "dev-clean",
        "dev-other",
        "test-clean",
        "test-other",
    ]
    random = np.random.default_rng(0)
    for speaker, part in enumerate(parts):
        chapter = tmp_path / f"LibriSpeech/{part}/{speaker}/7"
        texts = {f"{speaker}-7-{n:04d}": " ".join(random.choice(WORDS, 3)) for n in range(2)}
        for name, text in texts.items():
            wav(chapter / f"{name}.flac", speak(text, speaker))
        (chapter / f"{speaker}-7.trans.txt").write_text("".join(f"{name} {text}\n" for name, text in texts.items()))
    flags = ("--recipe", "librispeech", "--corpus-dir", tmp_path / "LibriSpeech")
    done = script("run.sh", *flags, "--size", "tiny", "--num-epochs", 1, "--use-fp16", "false", cwd=tmp_path)
    assert "Trained on 18 utterances" in done.err
    assert read_json(tmp_path / "data/splits.json")["splits"] == ["train", "dev", "test", "test-other"]
    assert set(ledger(tmp_path / "data", "test-other")) == {"6-7-0000", "6-7-0001"}
    assert score(tmp_path / "exp", "modified_beam_search", "test-other")["decoded"] == 2

    (tmp_path / "LibriSpeech/test-clean/5/7/5-7-0001.flac").unlink()
    assert (
        "5-7-0001, whose audio is missing" in run("corpus", "librispeech", "out", *flags[2:], cwd=tmp_path, code=1).err
    )


def test_the_demos_words_stay_small():
    assert sum(path.stat().st_size for path in (ROOT / "recipe_guard/corpora").rglob("*.flac")) < 2_000_000


@pytest.mark.needs("ffmpeg")
@pytest.mark.parametrize(("corpus", "count"), [("digits", 757), ("an4", 1078)])
@pytest.mark.slow
def test_real_speech_comes_through_whole(tmp_path, corpus, count):
    source, splits = SHARED / "corpora" / corpus, ("train", "dev", "test")
    if not source.exists():
        pytest.skip(f"needs the corpus in {source}")
    prepare(tmp_path, *(part for split in splits for part in (f"--{split}", source / split)))
    assert sum(row["status"] != "rejected" for split in splits for row in ledger(tmp_path, split).values()) == count
