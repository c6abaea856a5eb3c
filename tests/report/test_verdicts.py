import shutil
from dataclasses import replace

import pytest
import torch
from builders import append, features_gone, no_supervision, score, speech_dir, spoil, too_much_text
from commands import ROOT, run
from pages import report

from recipe_guard.common.files import read_jsonl, write_jsonl
from recipe_guard.common.history import History, Scanned
from recipe_guard.data.ledger import read_ledger, write_ledger


@pytest.mark.slow
def test_a_clean_run(prepared, exp):
    page = report(prepared, exp)
    assert page["h1"].startswith("Every utterance of test is scored")
    assert {"class": "cautions"} not in page.all("ul")
    assert f"{score(exp)['wer']:.2f}% WER" in page["header"]
    assert "95% interval {:.2f} to {:.2f}".format(*score(exp)["wer_ci95"]) in page["header"]
    assert "Given 90" in page["flow"]
    assert "Decoded 12" in page["flow"]
    assert "--max-cut-duration 120 costs nothing" in page["limits"]
    assert "all fit" in page["training"]
    assert len(page.all("svg")) == 7


@pytest.mark.slow
def test_the_summary_has_the_score_first_and_each_rejection_once(data, exp):
    rows = list(read_ledger(data / "ledger/train.jsonl"))
    rows[0] = replace(rows[0], status="rejected", stage="limits", code="too_long", detail="is too long.")
    write_ledger(data / "ledger/train.jsonl", rows)
    event = {"step": 0, "code": "too_long", "action": "filtered", "detail": "", "ids": [rows[0].id, rows[1].id]}
    write_jsonl(exp / "guard/events.jsonl", [event, event | {"code": "infeasible", "action": "rejected"}])
    out = run("report", "--data-dir", data, "--exp-dir", exp).out
    assert out.startswith(f"test, greedy_search: %WER {score(exp)['wer']:.2f} ")
    assert [out.count(f" {row.id}") for row in rows[:2]] == [1, 1]


def test_preparation_stopped_by_the_budget(tmp_path):
    train, data, exp = speech_dir(tmp_path / "train", 6), tmp_path / "data", tmp_path / "exp"
    for number in range(3):
        append(train, wav_scp=f"gone-{number} gone.wav", text=f"gone-{number} GO")
    run("import", "--train", train, "--data-dir", data, code=1)
    page = report(data, exp, "--failed-stage", "prepare")
    assert page.verdict == ("failed", "Preparation rejected more than its budget")
    assert "rejected 3 of 9 utterances" in page["header"]
    assert "train/wav.scp:7" in page["rejected"]
    assert report(data, exp, "--max-rejected", 0.5).verdict == ("caution", "Preparation has not finished")


def test_with_nothing_there_only_a_failure_is_reported(tmp_path):
    assert "holds no prepared data" in run("report", cwd=tmp_path, code=1).err
    assert not list(tmp_path.iterdir())
    page = report(tmp_path / "data", tmp_path / "exp", "--failed-stage", "prepare")
    assert page.verdict == ("failed", "Preparation failed")


@pytest.mark.slow
def test_before_training_and_before_decoding(prepared, exp, tmp_path):
    assert report(prepared, tmp_path / "new").verdict == ("caution", "Prepared, but not trained")
    shutil.rmtree(exp / "decode")
    assert report(prepared, exp).verdict == ("caution", "Trained, but not scored")


@pytest.mark.slow
def test_training_stopped_by_a_guard(data, tmp_path):
    spoil(data, "train", **{f"n{number}": no_supervision for number in range(20)})
    run("train", "--data-dir", data, "--exp-dir", tmp_path / "exp", "--max-duration", 4, code=1)
    for flags in ((), ("--failed-stage", "train")):
        page = report(data, tmp_path / "exp", *flags)
        assert page.verdict == ("failed", "Training did not finish")
        assert "the budget is 5.0%" in page["header"]


@pytest.mark.slow
def test_a_stop_before_the_first_step_is_not_hidden_by_an_earlier_ending(data, exp):
    spoil(data, "train", **{f"n{number}": too_much_text for number in range(20)})
    run("train", "--data-dir", data, "--exp-dir", exp, code=1)
    assert "20 infeasible" in report(data, exp, "--failed-stage", "train")["header"]


@pytest.mark.slow
def test_scores_from_before_a_killed_resume_are_out_of_date(prepared, exp):
    history = History(exp)
    history.started(10_000)
    history.losses("train", 10_100, {"loss": 0.1})
    page = report(prepared, exp)
    assert page.verdict == ("failed", "Training did not finish")
    assert "breaks off after step 10,100" in page["header"]
    assert page["header"].count("Out of date") == 2
    history.ended(None)
    assert report(prepared, exp).verdict == ("caution", "The scores are out of date")


@pytest.mark.parametrize("stage", ["prepare", "train", "decode"])
@pytest.mark.slow
def test_an_earlier_run_s_scores_do_not_hide_a_failure(prepared, exp, stage):
    page = report(prepared, exp, "--failed-stage", stage)
    assert page.verdict[0] == "failed"
    assert "from an earlier run" in page["header"] + page["errors"]


@pytest.mark.slow
def test_scores_of_another_test_set_are_out_of_date(data, exp):
    first, *rest = read_jsonl(data / "references/test.jsonl")
    write_jsonl(data / "references/test.jsonl", [first | {"text": "CORRECTED"}, *rest])
    assert report(data, exp).verdict == ("caution", "The scores are out of date")


@pytest.mark.slow
def test_an_incomplete_score(data, exp):
    spoil(data, "test", n3=features_gone)
    run("decode", "--data-dir", data, "--exp-dir", exp, code=1)
    page = report(data, exp, "--failed-stage", "decode")
    assert page.verdict == ("failed", "The score is incomplete")
    assert "11 of 12 utterances were decoded" in page["header"]
    assert "counted as deleted test-003" in page["errors"]


def test_a_version_1_folder(tmp_path):
    stored = shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "v1")
    page = report(stored / "data", stored / "exp")
    assert page["h1"] == "Every utterance of test is scored, but the model makes many errors"
    assert "recorded no losses" in page["training"]
    assert "train-001 has 2 supervisions" in page["batches"]
    assert len(page.all("img")) == 1


@pytest.mark.slow
def test_an_icefall_experiment_without_prepared_data(decoded, tmp_path):
    exp = tmp_path / "exp"
    shutil.copytree(decoded / "decode", exp / "decode")
    torch.save({"model": {}, "cur_epoch": 8}, exp / "epoch-8.pt")
    history = History(exp)
    history.scanned([Scanned(12.0, 40, None), Scanned(2.0, 100, 100)], chosen=False)
    page = report(tmp_path / "no-data", exp)
    assert page["h1"].startswith("Every utterance of test is scored")
    assert {"class": "cautions"} not in page.all("ul")
    assert "1 did not fit, so such batches run in pieces" in page["training"]


@pytest.mark.parametrize("content", [b"\xff\x00 not JSON", b'{"format_version": 1}', b"[1]", b'{"format_version": 99}'])
@pytest.mark.slow
def test_damaged_files_are_named_and_cost_only_their_own_part(data, exp, content):
    damaged = [data / "ledger/dev.jsonl", data / "limits.json", exp / "suspects.json"]
    damaged += [exp / "decode/test/greedy_search/score.json", data / "fbank/cuts_train.jsonl.gz"]
    batch = exp / "guard/batches/batch-step1-rank0-0.pt"
    batch.parent.mkdir(parents=True)
    for path in (*damaged[:-1], batch, exp / "history.jsonl", exp / "guard/events.jsonl"):
        path.write_bytes(content)
    damaged[-1].write_bytes(damaged[-1].read_bytes()[:-100])
    page = report(data, exp, code=1)
    assert page.verdict[0] == "caution"
    assert all(str(path) in page["header"] for path in damaged)
    assert "does not open as a saved batch" in page["batches"]
    assert "Given 90" in page["flow"]
    assert "ctc-greedy-search" in page["errors"]
