"""Files that format version 1 wrote, for a very small model. Never regenerate them: add a folder for a new version."""

import shutil
from pathlib import Path

import pytest
from builders import score
from commands import run

from recipe_guard import Policy
from recipe_guard.common.history import read_history
from recipe_guard.plugin.train.run_state import Books


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1")


def test_the_ledger_events_and_scores_open(stored):
    report = run("report", cwd=stored).out
    assert "train/text:5: no-audio has a transcript" in report
    assert "several_supervisions, rejected: 1 utterance: train-001" in report
    assert "scored 1 of 1 utterances" in report


def test_the_saved_batch_opens(stored):
    (batch,) = stored.glob("exp/guard/batches/*.pt")
    assert "* train-001 has 2 supervisions" in run("inspect", batch).out
    assert "train-001 has 2 supervisions" in run("replay", batch, code=1).out


def test_the_run_decodes_as_it_did_and_resumes(stored):
    before = score(stored / "exp")
    run("decode", cwd=stored)
    assert score(stored / "exp")["errors"] == before["errors"]
    log = run("train", "--num-epochs", 2, "--max-duration", 1, cwd=stored).err
    assert "Resuming from exp/epoch-1.pt" in log
    assert "Trained on 6 utterances" in log


def test_the_shards_history_suspects_and_plugin_state_open(stored):
    shutil.copytree(Path(__file__).with_name("v1_additions"), stored, dirs_exist_ok=True)
    assert [point.step for point in read_history(stored / "exp").train] == [8]
    assert "those that it fits worst are in exp/suspects.txt" in run("report", cwd=stored).out
    assert "Trained on 6" in run("train", "--shar", "true", "--num-epochs", 2, "--max-duration", 1, cwd=stored).err
    books = Books(Policy())
    books.params.update(exp_dir=stored / "exp", batch_idx_train=9)
    assert books.record.rejected["dev"]["dev-003"].code == "non_finite_features"
