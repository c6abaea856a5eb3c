"""The guards on batches of lhotse's own dataset, as icefall has them."""

import os

import builders as b
import numpy as np
import pytest
import torch
from builders import blamed, cuts, spoil
from commands import run
from lhotse import CutSet
from lhotse.dataset import K2SpeechRecognitionDataset
from torch.utils.data import DataLoader

from recipe_guard import Guard, GuardedDataset


def first_cuts(data, count=8):
    return CutSet.from_cuts(list(cuts(data).values())[:count])


@pytest.mark.parametrize("return_cuts", [True, False])
def test_an_unreadable_cut_costs_only_itself_and_every_row_is_named(data, tmp_path, return_cuts):
    spoil(
        data, "train", n1=b.features_gone, n3=b.no_supervision, n4=b.two_supervisions, n6=b.features_filled_with(np.nan)
    )
    dataset, model = GuardedDataset(K2SpeechRecognitionDataset(return_cuts)), torch.nn.Linear(80, 1)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), lambda batch: model(batch["inputs"]), tmp_path)
    (batch,) = DataLoader(
        dataset, batch_size=None, sampler=[first_cuts(data)], num_workers=1, multiprocessing_context="fork"
    )
    assert guard.step(batch).utterances == 4
    assert blamed(tmp_path) == {
        "train-001": "unreadable",
        "train-003": "no_supervision",
        "train-004": "several_supervisions",
        "train-006": "non_finite_features",
    }


def test_inspect_opens_a_batch_as_icefall_saves_it(data, tmp_path):
    spoil(data, "train", n4=b.two_supervisions, n6=b.features_filled_with(np.nan))
    torch.save(K2SpeechRecognitionDataset(return_cuts=True)[first_cuts(data)], tmp_path / "batch-1.pt")
    rows = [line.split() for line in run("inspect", tmp_path / "batch-1.pt").out.splitlines()[2:10]]
    assert sorted(row[2] for row in rows if row[0] == "*") == ["train-004", "train-006"]
    assert sum(row[0] != "*" for row in rows) == 6


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_inspect_runs_nothing_that_a_file_names(tmp_path):
    torch.save({"inputs": MakesAFolder(tmp_path / "ran")}, tmp_path / "batch.pt")
    assert "mkdir, which has no place in a batch" in run("inspect", tmp_path / "batch.pt", code=1).err
    assert not (tmp_path / "ran").exists()
