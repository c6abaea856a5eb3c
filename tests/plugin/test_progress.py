"""What a run says while it trains, and what it keeps."""

import json
import logging
import re
import shutil
from types import SimpleNamespace

import pytest
from builders import WORDS_MODEL, events, score
from commands import run
from scripts import TOY

from recipe_guard.common.history import History, read_history
from recipe_guard.decode import dev_progress
from recipe_guard.decode.dev_progress import DevProgress
from recipe_guard.decode.options import ModelOptions
from recipe_guard.decode.trained_conformer import TrainedConformer


@pytest.mark.slow
def test_each_epoch_has_a_dev_error_rate_and_decoding_averages_what_dev_chose(trained, prepared, tmp_path):
    assert [point.epoch for point in read_history(trained).dev] == list(range(1, 9))
    choice = json.loads((trained / "averaging.json").read_text())
    errors = {each["avg"]: each["transducer"] + each["ctc"] for each in choice["dev"]}
    assert errors.keys() == {1, 2, 4}
    assert errors[choice["avg"]] == min(errors.values())

    exp = shutil.copytree(trained, tmp_path / "exp")
    (exp / "averaging.json").write_text(json.dumps(choice | {"avg": 3}))
    run("decode", "--data-dir", prepared, "--exp-dir", exp)
    assert score(exp)["checkpoints"] == ["epoch-6.pt", "epoch-7.pt", "epoch-8.pt"]


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [("train", "--model", "ctc"), ("icefall-train", TOY)], ids=["own", "icefall"])
def test_the_console_shows_the_time_left_and_old_epochs_are_removed(trainer, prepared, tmp_path):
    flags = "--num-epochs", 3, "--keep-epochs", 2, "--max-duration", 30
    done = run(*trainer, "--data-dir", prepared, "--exp-dir", tmp_path, *flags)
    assert len(re.findall(r"Epoch \d of 3: .*0:00:\d\d left", done.err)) == 3
    assert "batch 0 of" not in done.err  # the toy script's own line
    assert sorted(path.name for path in tmp_path.glob("epoch-*")) == ["epoch-2.pt", "epoch-3.pt"]
    assert read_history(tmp_path).settings.seed == 42


def test_a_model_that_recognises_nothing_well_past_its_warm_up_is_warned_of_once(prepared, tmp_path, caplog):
    model = TrainedConformer.load(WORDS_MODEL / "exp", ModelOptions())
    progress = DevProgress(tmp_path, [prepared / "fbank/cuts_dev.jsonl.gz"], num_epochs=9, warm_step=500)
    progress.after_epoch(model, epoch=1, step=5000)
    model.module.encoder.requires_grad_(False)
    for weight in model.module.encoder.parameters():
        weight.zero_()
    for step in (1900, 2100, 2300):
        progress.after_epoch(model, epoch=2, step=step)
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.startswith("After 2,100 steps the model still recognises next to nothing. Likely causes")


@pytest.mark.parametrize(("halfway", "warnings"), [(97.0, 0), (84.0, 1)])
def test_a_model_that_is_only_slow_is_not_warned_of(tmp_path, caplog, monkeypatch, halfway, warnings):
    History(tmp_path).dev_errors(step=1000, epoch=1, metric="wer", percent={"ctc": halfway})
    monkeypatch.setattr(DevProgress, "_measure", lambda *_: {"ctc": 81.0})
    DevProgress(tmp_path, [], num_epochs=9, warm_step=500).after_epoch(None, epoch=2, step=2000)
    assert caplog.text.count("next to nothing") == warnings


def test_the_time_left_goes_by_whole_epochs(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(dev_progress, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    progress = DevProgress(tmp_path, [], num_epochs=5, warm_step=0, is_mid_epoch=True)
    for epoch, now in ((2, 3), (3, 63), (4, 143)):
        clock.monotonic = lambda now=now: now
        progress.after_epoch(None, epoch, step=epoch)
    assert [line.partition(": ")[2] for line in caplog.messages] == ["3 epochs left.", "0:02:00 left.", "0:01:10 left."]


@pytest.mark.slow
def test_a_rollback_is_in_the_events_and_the_report(prepared, tmp_path):
    folders = "--data-dir", prepared, "--exp-dir", tmp_path
    run("train", *folders, "--model", "ctc", "--num-epochs", 1, "--max-duration", 8, setup=_diverging_at_step_five)
    assert [event["step"] for event in events(tmp_path) if event["action"] == "rolled_back"] == [5]
    assert "training went on after 1 rollback" in run("report", *folders).out


def _diverging_at_step_five():
    from recipe_guard.train.loop import Loop

    step = Loop._step

    def diverging(self, *arguments):
        if self._run.position.step == 4:
            self._run.model.ctc.weight.data.fill_(float("nan"))
        return step(self, *arguments)

    Loop._step = diverging
