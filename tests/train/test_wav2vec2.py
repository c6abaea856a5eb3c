"""Fine-tuning a published model of wav2vec2's kind."""

import os
import shutil
import signal

import numpy as np
import pytest
import torch
from builders import assert_same_weights, blamed, events, ledger, score, speak, speech_dir, spoil, wav, weights
from commands import rank_environments, start
from in_process import prepare, run
from lhotse import CutSet
from shar.shards import write_shar
from tiny_wav2vec2 import publish
from toy import MB, cap_memory

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.history import read_history
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.foreign_cuts import build_cut
from recipe_guard.data.layout import DataDir
from recipe_guard.deploy.loading import load_model
from recipe_guard.experiment.plan import Wav2Vec2Plan
from recipe_guard.loading.loader import load_samples
from recipe_guard.models.tokenizer import Tokenizer

FLAGS = "--num-epochs", 2, "--max-duration", 5, "--frozen-layers", 1, "--base-lr", 0.01, "--tensorboard", "false"
FLAGS += "--augment", "true", "--save-every-n", 4
SMALL = {"train": 16, "dev": 3}


def corpus(folder, count, spell=str):
    rows = (line.partition(" ") for line in (speech_dir(folder, count) / "text").read_text().splitlines())
    (folder / "text").write_text("".join(f"{name} {spell(text)}\n" for name, _, text in rows), "utf-8")
    return folder


def prepare_for(base, data, *sources, shar=()):
    tuning = "--finetune-from", base
    stages = [("fbank", *shar), ("bpe", *tuning), ("limits", *tuning), *([("shar", *tuning)] if shar else [])]
    return prepare(data, *sources, *tuning, stages=stages)


def pieces(data):
    return "".join(Tokenizer.load(data / "lang_bpe/bpe.model").pieces[3:])


@pytest.fixture(scope="module")
def published(once):
    """A `base`, and `data` that is prepared for it."""

    def build(folder):
        publish(folder / "base")
        counts = {"train": 24, "dev": 4, "test": 4}
        sources = [part for name, count in counts.items() for part in (f"--{name}", corpus(folder / name, count))]
        prepare_for(folder / "base", folder / "data", *sources)

    return once("published", build)


def training(published, exp, data=None):
    return "train", "--data-dir", data or published / "data", "--exp-dir", exp, "--finetune-from", published / "base"


@pytest.fixture(scope="module")
def tuned(once, published):
    return once("tuned", lambda exp: run(*training(published, exp), *FLAGS))


def test_text_comes_to_the_bases_case_and_the_few_characters_that_it_lacks_are_added(published, tmp_path):
    source = corpus(tmp_path / "train", 6, lambda text: f"{text.capitalize()}, olé!")
    assert "It gains 'É'" in prepare_for(published / "base", tmp_path / "data", "--train", source)
    assert pieces(tmp_path / "data") == "▁'ABCDEFGHIJKLMNOPQRSTUVWXYZÉ"
    assert CutTable.read(tmp_path / "data/fbank/cuts_train.jsonl.gz").texts[0].endswith(" OLÉ")
    flags = "--data-dir", tmp_path / "data", "--finetune-from", published / "base", "--tokens", "bpe"
    assert "need --new-tokenizer true" in run("bpe", *flags, code=2).err


def test_fast_speech_is_judged_by_its_frame_rate(published, tmp_path):
    source = corpus(tmp_path / "train", 6, lambda text: " ".join([text] * 4))  # some 35 characters a second
    prepare_for(published / "base", tmp_path / "data", "--train", source)
    assert "infeasible" not in {row.get("code") for row in ledger(tmp_path / "data").values()}


def test_a_wrong_name_is_refused_before_any_audio_is_read(published, tmp_path):
    flags = "--train", published / "train", "--data-dir", tmp_path / "data", "--finetune-from", tmp_path / "typo"
    assert "typo does not exist" in run("import", *flags, code=2).err
    assert not (tmp_path / "data").exists()


def test_cuts_from_shards_and_their_copies_keep_their_audio(published, tmp_path):
    imported = CutSet.from_file(published / "data/manifests/cuts_test.jsonl.gz").to_eager()
    shards = write_shar(tmp_path / "shards", imported, [4], recording="flac")
    prepare(tmp_path / "data", "--train", shards, "--dev", published / "dev", stages=[("fbank", "--perturb-speed", 1)])
    table = CutTable.read(*DataDir(tmp_path / "data").train_manifests())
    assert len(table) == 12
    for row, name in enumerate(table.ids):
        samples, original = load_samples(build_cut(table.cut(row))), imported[name.partition("_sp")[0]].load_audio()
        assert len(samples) == table.frames(row)
        assert samples.std().item() == pytest.approx(original.std(), rel=0.05)


def test_a_cpu_trains_little_and_a_gpu_all():
    cpu, gpu = (Wav2Vec2Plan(10 * 3600, device) for device in ("cpu", "cuda"))
    assert (cpu.frozen_layers(24), cpu.epochs, gpu.frozen_layers(24)) == (18, 1, 0)
    assert Wav2Vec2Plan(300, "cpu").epochs > 3 < gpu.epochs
    schedule = Wav2Vec2Plan(300, "cpu", num_epochs=2).schedule(100)
    assert schedule.learning_rate(200, 1.99) < schedule.learning_rate(schedule.warm_step, 0.2) / 10


@pytest.mark.slow
def test_it_learns_above_the_frozen_layers_and_saves_only_those_weights(published, tuned):
    losses = [point.losses["ctc_loss"] for point in read_history(tuned).train]
    assert losses[-1] < 0.7 * losses[0]
    first, last = weights(tuned / "start.pt"), weights(tuned / "epoch-2.pt")
    assert set(last) == {name for name in first if ".layers.1." in name or name.startswith("ctc")}
    assert_same_weights(first, load_model(published / "base").module.state_dict())
    assert_same_weights(first | last, load_model(tuned).module.state_dict())


@pytest.mark.slow
def test_a_moved_experiment_decodes_without_its_base_and_scores_it_all_the_same(published, tuned, tmp_path):
    exp, base = shutil.copytree(tuned, tmp_path / "far/exp"), shutil.copytree(published / "base", tmp_path / "base")
    (tmp_path / "hotwords").write_text("go left\n")
    guided = "--lm", "train", "--ngram-lm-scale", 0.5, "--word-bonus", 0, "--hotwords", tmp_path / "hotwords"
    done = run("decode", "--data-dir", published / "data", "--exp-dir", exp, *guided)
    assert "test, before fine-tuning (ctc-greedy-search): %WER" in done.out
    assert score(exp, "ctc-decoding-lm-hotwords")["decoded"] == 4

    run("evaluate", "--exp-dir", base, "--test", published / "test", "--nj", 1)
    direct, tuned_words = (next(folder.glob("decode/*/ctc-greedy-search/hyp.txt")) for folder in (base, exp))
    assert (exp / "decode/test/base/hyp.txt").read_text() == direct.read_text() != tuned_words.read_text()

    (exp / "start.pt").unlink()
    with pytest.raises(RecipeError, match=r"Put its run's own start\.pt beside it"):
        load_model(exp)


def _killed_in_step_seven():
    from recipe_guard.train.loop import Loop

    def step(loop, *arguments, step=Loop._step):
        if loop._run.position.step == 6:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(loop, *arguments)

    Loop._step = step


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(published, tuned, tmp_path):
    command = *training(published, tmp_path), *FLAGS
    run(*command, "--max-restarts", 0, setup=_killed_in_step_seven, code=1)
    assert "checkpoint-4.pt" in run(*command).err
    assert_same_weights(weights(tmp_path / "epoch-2.pt"), weights(tuned / "epoch-2.pt"))


def _hungry():
    """From the first step on, each second of padded audio costs the model 200 MB, and there are 500."""
    from recipe_guard.models.wav2vec2 import Wav2Vec2Ctc
    from recipe_guard.train.loop import Loop

    def hungry(self, features, *rest, forward=Wav2Vec2Ctc.forward):
        torch.empty(2 * features.size(0) * features.size(1) * MB, dtype=torch.uint8)
        return forward(self, features, *rest)

    def train(loop, train=Loop.train):
        Wav2Vec2Ctc.forward = hungry
        cap_memory(500)
        train(loop)

    Loop.train = train


@pytest.mark.slow
def test_two_ranks_survive_a_nan_clip_and_running_out_of_memory(published, tmp_path):
    def nan_audio(cut, data):
        samples = np.where(np.arange(32000) == 900, np.nan, np.resize(speak(), 32000))
        cut["recording"]["sources"][0]["source"] = str(wav(data / "nan.wav", samples, subtype="FLOAT"))

    data, exp = shutil.copytree(published / "data", tmp_path / "data", symlinks=True), tmp_path / "exp"
    spoil(data, "train", n3=nan_audio)
    command = *training(published, exp, data), *FLAGS, "--num-epochs", 1, "--frozen-layers", 0
    ranks = [start(*command, setup=_hungry, env=env) for env in rank_environments(2)]
    log, _ = [rank.wait().expecting(0).err for rank in ranks]
    assert "Trained on 23 utterances" in log
    assert blamed(exp) == {"train-003": "non_finite_features"}
    assert "split" in {event["action"] for event in events(exp)}
    saved = next(event["batch"] for event in events(exp) if event["ids"])
    assert "train-003" in run("replay", saved, code=1).out


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_another_script_gets_new_characters_and_trains_from_shards_with_masks(published, tmp_path, device):
    signs = str.maketrans({"G": "走", "S": "停", "L": "左", "R": "右", "Y": "是"} | dict.fromkeys("OTPEFIH "))
    train, dev = (corpus(tmp_path / name, count, lambda text: text.translate(signs)) for name, count in SMALL.items())
    data, exp, shar = tmp_path / "data", tmp_path / "exp", ("--shar", "true")
    prepare_for(published / "base", data, "--train", train, "--dev", dev, "--test", published / "test", shar=shar)
    assert set(pieces(data)) == set("▁走停左右是")
    log = run(*training(published, exp, data), *FLAGS, *shar, "--num-epochs", 1, "--warm-step", 0).err
    assert f"1 x {device}" in log
    assert "with a new head of 9 tokens" in log
    assert "Trained on 16 utterances" in log
