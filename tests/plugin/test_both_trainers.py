"""What must be the same under the recipe's own trainer and under an icefall script."""

import itertools
import logging
import os
import sys

import numpy as np
import pytest
import torch
from builders import RATE, append, blamed, events, speak, speech_dir, spoil, two_supervisions, verdicts, wav
from commands import prepare, run
from scripts import NAN, TOY

from recipe_guard.cli import main
from recipe_guard.common.files import read_jsonl, write_jsonl
from recipe_guard.plugin.decode.decode_batches import DecodeBatches
from recipe_guard.scoring.coverage import Coverage


def own(data, exp, *flags, **options):
    quick = "--model", "ctc", "--tensorboard", "false", "--num-epochs", 1
    return run("train", "--data-dir", data, "--exp-dir", exp, *quick, "--max-duration", 10, *flags, **options)


def _exec_in_this_process():
    def execv(_, command):
        sys.argv = command[command.index("recipe_guard") :]
        logging.getLogger("recipe_guard").handlers.clear()
        main()

    os.execv = execv


def icefall_train(*arguments, **options):
    """Without the seconds that a new Python takes to import torch."""
    return run("icefall-train", *arguments, setup=_exec_in_this_process, **options)


def icefall(data, exp, *flags, **options):
    usual = "--num-epochs", 1, "--max-duration", 10
    return icefall_train(TOY, "--data-dir", data, "--exp-dir", exp, *usual, *flags, **options)


both = pytest.mark.parametrize("train", [own, icefall])


@both
@pytest.mark.slow
def test_a_corpus_that_is_too_small_for_its_vocabulary_is_told_before_the_first_epoch(train, data, tmp_path):
    cuts = list(read_jsonl(path := data / "fbank/cuts_train.jsonl.gz"))
    for cut, letters in zip(cuts, itertools.product("GOST", repeat=3), strict=False):
        cut["supervisions"][0]["text"] = "".join(letters)
    write_jsonl(path, cuts)
    before, _, after = train(data, tmp_path / "exp").err.partition("Epoch 1")
    assert ("64 of them are said only once" in before, bool(after)) == (True, True)


@both
@pytest.mark.slow
def test_raise_stops_for_a_malformed_cut_and_not_for_one_that_the_limits_filter(train, data, tmp_path):
    spoil(data, "train", n3=lambda cut, _: cut["supervisions"][0].update(text="GO " * 25))
    train(data, tmp_path / "filtered", "--on-bad-batch", "raise")
    assert blamed(tmp_path / "filtered").keys() == {"train-003"}
    spoil(data, "train", n5=two_supervisions)
    assert "train-005 has 2 supervisions" in train(data, tmp_path / "bad", "--on-bad-batch", "raise", code=1).err


@both
@pytest.mark.slow
def test_rejections_last_until_the_data_is_fixed(train, data, tmp_path):
    spoil(data, "train", n1=NAN, n2=two_supervisions)
    train(data, tmp_path)
    assert "train-001" in train(data, tmp_path).err
    assert len(events(tmp_path)) == 2
    manifest = data / "fbank/cuts_train.jsonl.gz"
    write_jsonl(manifest, [cut for cut in read_jsonl(manifest) if cut["id"] not in ("train-001", "train-002")])
    assert "No utterance was left out" in train(data, tmp_path, "--num-epochs", 2).err


def count_passes():
    from recipe_guard.guards.oom_scan import OomScan

    original = OomScan._run_beside_ballast
    OomScan._run_beside_ballast = lambda *arguments: (print("scan pass"), original(*arguments))


@pytest.mark.slow
def test_the_oom_scan_is_remembered_for_as_long_as_it_holds(prepared, tmp_path):
    assert "scan pass" in own(prepared, tmp_path, setup=count_passes).out
    assert "scan pass" not in own(prepared, tmp_path, "--num-epochs", 2, setup=count_passes).out
    assert "scan pass" in own(prepared, tmp_path, "--num-epochs", 3, "--max-duration", 30, setup=count_passes).out


@both
@pytest.mark.slow
def test_long_utterances_are_trained_on_and_an_unsegmented_one_is_named(train, tmp_path):
    source = speech_dir(tmp_path / "train", 18)
    for name, words in {"long-a": 80, "long-b": 120}.items():
        samples = speak(text := " ".join(["GO", "LEFT"] * (words // 2)))
        assert 28 < len(samples) / RATE < 90
        append(source, wav_scp=f"{name} {wav(source / f'{name}.wav', samples)}", text=f"{name} {text}")
    talk = wav(source / "talk.wav", np.resize(samples, 400 * RATE))
    append(source, wav_scp=f"talk {talk}", text=f"talk {' '.join([text] * 8)}")
    said = prepare(tmp_path / "data", "--train", source, "--dev", speech_dir(tmp_path / "dev", 3))
    assert verdicts(tmp_path / "data") == {"talk": "too_long"}
    assert "Segment it" in said
    assert "Trained on 20 utterances" in train(tmp_path / "data", tmp_path / "exp").err


def test_a_script_gets_a_short_clip_padded_as_our_recognizer_pads_it():
    inputs, lengths = torch.randn(2, 12, 80), torch.tensor([12, 4])
    batch = {"inputs": inputs, "supervisions": {"text": ["A", "B"], "num_frames": lengths}, "cut_ids": ["a", "b"]}
    (padded,) = DecodeBatches([batch], Coverage("test"), shortest_frames=9)
    assert padded["supervisions"]["num_frames"].tolist() == [12, 9]
    assert torch.equal(padded["inputs"][1, :9], inputs[1, [0, 1, 2, 3, 3, 3, 3, 3, 3]])
    assert torch.equal(padded["inputs"][0], inputs[0])


@both
def test_both_take_every_option_of_the_guards(train, prepared, tmp_path):
    train(prepared, tmp_path / "exp", "--max-failed-steps", 3, "--max-saved-mb", 1, "--check-options")
    assert not (tmp_path / "exp").exists()
