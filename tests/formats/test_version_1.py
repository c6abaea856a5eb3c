"""Files that format version 1 wrote, for very small models. Never regenerate them: add a folder for a new version.

The model of `v1` is untrained. That of `v1_words` knows the words of `builders.speak`: release 0.1.0 trained it for 12
epochs on 240 utterances of up to 16 words, then on the stored data until two batches into epoch 14.

`v1_plans` has the files that later runs of that release added. On the data of `v1_words`, `tuned` is its model after
fine-tuning, and `toy` is the toy icefall recipe's, which gets few words right.

`v1_export` is that release's export of `v1_words`, which tests/export opens.
"""

import shutil

import pytest
import torch
from builders import WORDS_MODEL, score, speak
from commands import ROOT, run

from recipe_guard import Recognizer
from recipe_guard.common.history import read_history
from recipe_guard.experiment.folder import Experiment

FORMATS = ROOT / "tests/formats"
TOY = ROOT / "tests/plugin/checkout/egs/words/ASR/toy/train.py"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FORMATS / "v1", tmp_path / "v1")


@pytest.mark.slow
def test_the_ledger_events_and_scores_open(stored):
    report = run("report", cwd=stored).out
    assert "train/text:5: no-audio has a transcript" in report
    assert "several_supervisions, rejected: 1 utterance: train-001" in report
    assert "scored 1 of 1 utterances" in report


@pytest.mark.slow
def test_the_saved_batch_opens(stored):
    (batch,) = stored.glob("exp/guard/batches/*.pt")
    assert "* train-001 has 2 supervisions" in run("inspect", batch).out
    assert "train-001 has 2 supervisions" in run("replay", batch, code=1).out


@pytest.mark.slow
def test_a_run_with_a_rejected_cut_decodes_over_its_old_results_and_resumes(stored):
    assert "test, ctc-greedy-search: %WER" in run("decode", cwd=stored).out
    log = run("train", "--num-epochs", 2, "--max-duration", 1, cwd=stored).err
    assert "Resuming from exp/epoch-1.pt" in log
    assert "Trained on 6 utterances" in log


@pytest.mark.slow
def test_the_shards_history_and_suspects_open(stored):
    shutil.copytree(FORMATS / "v1_additions", stored, dirs_exist_ok=True)
    assert [point.step for point in read_history(stored / "exp").train] == [8]
    assert "those that it fits worst are in exp/suspects.txt" in run("report", cwd=stored).out
    assert "Trained on 6" in run("train", "--shar", "true", "--num-epochs", 2, "--max-duration", 1, cwd=stored).err


@pytest.mark.slow
def test_the_plugins_counts_and_history_carry_over(stored):
    shutil.copytree(FORMATS / "v1_additions", stored, dirs_exist_ok=True)
    cuts = "--train-cuts", "data/fbank/cuts_train.jsonl.gz", "--dev-cuts", "data/fbank/cuts_test.jsonl.gz"
    toy = "exec", *cuts, TOY, "--bpe-model", "data/lang_bpe/bpe.model"
    run(*toy, "--exp-dir", "toy", cwd=stored)  # the script's own checkpoint is not among the stored files
    checkpoint = torch.load(stored / "toy/epoch-1.pt", weights_only=False)
    torch.save(checkpoint | {"batch_idx_train": 8}, stored / "exp/epoch-1.pt")

    log = run(*toy, "--exp-dir", "exp", "--start-epoch", 2, "--num-epochs", 2, cwd=stored).err
    assert "Trained on 6 utterances" in log  # 3 then, and 3 now
    assert "Steps that made no update because they failed: 3." in log
    history = read_history(stored / "exp")
    assert (history.first_steps, len(history.train), history.train[0].step) == ([5, 9], 2, 8)


@pytest.fixture
def words(tmp_path):
    return shutil.copytree(WORDS_MODEL, tmp_path / "words", ignore=shutil.ignore_patterns("decode"))


def assert_decodes_as_it_did(folder):
    run("decode", "--decoding-method", "all", "--avg", 1, cwd=folder)
    for method in ("greedy_search", "modified_beam_search", "ctc-greedy-search", "ctc-decoding"):
        then, now = ((root / "exp/decode/test" / method / "hyp.txt").read_text() for root in (WORDS_MODEL, folder))
        assert now == then == "test-000 RIGHT STOP GO\ntest-001 YES\ntest-002 LEFT GO YES\n", method


def test_each_search_finds_the_words_that_it_found(words):
    assert_decodes_as_it_did(words)


@pytest.mark.parametrize(("name", "batch"), [("epoch-13.pt", 0), ("checkpoint-1520.pt", 2)])
@pytest.mark.slow
def test_training_resumes_where_it_stopped_and_keeps_its_words(words, name, batch):
    if name.startswith("epoch"):
        (words / "exp/checkpoint-1520.pt").unlink()
    flags = "--num-epochs", 14, "--max-duration", 1, "--dropout", 0, "--enable-spec-aug", "false"
    log = run("train", *flags, cwd=words).err
    assert f"Resuming from exp/{name}, at batch {batch} of epoch 14." in log
    # These are the figures that the release itself reached: no batch is lost or repeated, and Adam carries on.
    assert "Trained on 2,892 utterances" in log
    checkpoint = torch.load(words / "exp/epoch-14.pt")
    assert checkpoint["batch_idx_train"] == 1524
    assert {int(state["step"]) for state in checkpoint["optimizer"]["state"].values()} == {1524}
    assert_decodes_as_it_did(words)
    assert score(words / "exp")["checkpoints"] == ["epoch-14.pt"]


# What the release itself gave: the words for SPOKEN, the size of the averaged weights, and after one more epoch the
# steps and the size of its weights.
SPOKEN = ["GO LEFT", "YES STOP RIGHT", "NO GO"]
HEARD = {
    "tuned": ["GO LEFT", "YES STOP RIGHT", "GO GO"],
    "toy": ["GO YES GO YES GO STOP", "YES STOP LEFT YES GO YES", "RIGHT LEFT YES GO"],
}
AVERAGED = {"tuned": 3882.860201, "toy": 4228.488208}
RESUMED = {"tuned": (27, 3882.821751), "toy": (122, 4277.754886)}


@pytest.fixture
def plans(words, monkeypatch):
    monkeypatch.setenv("ICEFALL_ROOT", str(TOY.parents[4]))
    (words / "exp").rename(words / "base")
    return shutil.copytree(FORMATS / "v1_plans", words, dirs_exist_ok=True)


def size_of(checkpoint):
    return sum(weight.double().abs().sum().item() for weight in checkpoint["model"].values() if weight.dim())


@pytest.mark.parametrize("name", HEARD)
def test_a_run_decodes_with_the_epochs_that_dev_chose(plans, name):
    assert size_of(Experiment(plans / name).average().load()) == pytest.approx(AVERAGED[name], abs=1e-4)
    recognizer = Recognizer(plans / name)
    assert [recognizer.transcribe(speak(text).astype("float32"), 16000).text for text in SPOKEN] == HEARD[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMED)
def test_a_finished_run_is_known_by_its_record_and_extends_as_it_would_have(plans, name):
    command, flags, last = {
        "tuned": (("train", "--finetune-from", "base", "--max-duration", 2), (), 8),
        "toy": (("icefall-train", TOY.parent), ("--", "--lr", 0.02, "--use-ctc", 1, "--width", 12), 60),
    }[name]

    def train(epochs, *more, **expected):
        return run(*command, "--exp-dir", name, "--num-epochs", epochs, *more, *flags, cwd=plans, **expected)

    train(last)
    assert "with --seed 42, not 7" in train(last, "--seed", 7, code=1).err
    train(last + 1)
    checkpoint = torch.load(plans / name / f"epoch-{last + 1}.pt", weights_only=False)
    assert (checkpoint["batch_idx_train"], size_of(checkpoint)) == pytest.approx(RESUMED[name], rel=1e-4)
    assert (Experiment(plans / name).provenance().base or {}).get("from") == {"tuned": "../base"}.get(name)
