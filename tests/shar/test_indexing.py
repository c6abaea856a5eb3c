"""Each case runs in a process of its own, because the call changes lhotse for good."""

import numpy as np
import pytest
from commands import Process
from lhotse import CutSet
from lhotse.dataset import K2SpeechRecognitionDataset, SimpleCutSampler
from torch.utils.data import DataLoader

import recipe_guard
from recipe_guard.common.errors import RecipeError


class ByIndex:
    def __init__(self, cuts):
        self.cuts = cuts

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.cuts[index].duration


def _loops_raise(manifest):
    recipe_guard.forbid_lazy_indexing()
    for indices in (range(20), np.arange(20), [7] * 20):
        cuts = CutSet.from_file(manifest)
        with pytest.raises(RecipeError, match=r"(?s)test_indexing.py:\d+ .* from its start.*for cut in cuts"):
            [cuts[index] for index in indices]
    with pytest.raises(RecipeError, match="shar_loader"):
        list(DataLoader(ByIndex(CutSet.from_file(manifest)), num_workers=1, multiprocessing_context="fork"))


def _the_rest_still_works(manifest):
    for _ in range(3):
        recipe_guard.forbid_lazy_indexing()
    cuts = CutSet.from_file(manifest)
    eager = cuts.to_eager()
    assert [eager[index].id for index in range(len(eager))] == [cut.id for cut in cuts]
    assert eager[eager[5].id] == eager[5]
    assert [cuts[0].id for _ in range(10)] == [eager[0].id] * 10
    assert len(cuts.sample(10)) == 10
    assert (cuts[3].id, cuts[9].id) == (eager[3].id, eager[9].id)
    batches = [K2SpeechRecognitionDataset()[batch] for batch in SimpleCutSampler(cuts, max_cuts=30)]
    assert sum(len(batch["inputs"]) for batch in batches) == len(eager)


@pytest.mark.parametrize("case", [_loops_raise, _the_rest_still_works])
def test_forbidding_lazy_indexing(prepared, case):
    Process(case, prepared / "fbank/cuts_train.jsonl.gz").wait().expecting(0)
