"""Stage 4, Shar as a source, and training from either."""

import os
import shutil
from collections import Counter
from functools import partial

import builders as b
import numpy as np
import pytest
from builders import assert_same_weights, blamed, cuts, ledger, speech_dir, spoil, verdicts, weights
from commands import script
from in_process import run
from lhotse import CutSet, Fbank, FbankConfig
from lhotse.utils import fastcopy
from shards import QUICK, ids_in, swap, train, truncate, write_shar

from recipe_guard.common.files import read_jsonl, write_jsonl
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.foreign_cuts import build_cut
from recipe_guard.loading.loader import load_features


@pytest.fixture(scope="module")
def sharded(once, prepared):
    def build(folder):
        shutil.copytree(prepared, folder / "data", symlinks=True)
        run("shar", "--data-dir", folder / "data", "--shard-size", 20)

    return once("sharded", build) / "data"


@pytest.fixture
def data(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "data", symlinks=True)


def test_lhotse_reads_the_shards_which_are_shuffled(sharded):
    stored, originals = list(CutSet.from_shar(in_dir=sharded / "shar/train")), cuts(sharded)
    assert sorted(cut.id for cut in stored) == list(originals) != [cut.id for cut in stored]
    assert len(list(sharded.glob("shar/train/cuts.*"))) == 5
    for cut in stored:
        assert cut.supervisions == originals[cut.id].supervisions
        np.testing.assert_allclose(cut.load_features(), originals[cut.id].load_features(), atol=2**-5)


def test_running_again_rewrites_only_what_is_damaged_or_stale(data):
    def times():
        return {path.name: path.stat().st_mtime_ns for path in data.glob("shar/train/*")}

    command, before = ("shar", "--data-dir", data, "--shard-size", 20), times()
    assert "nothing to do" in run(*command).err
    truncate(data / "shar/train/features.000002.tar")
    run(*command)
    assert {name for name in before if times()[name] != before[name]} == {"cuts.000002.jsonl.gz", "features.000002.tar"}
    run(*command, "--shard-size", 50)
    assert len(times()) == 4
    assert len(list(CutSet.from_shar(in_dir=data / "shar/train"))) == 90
    assert sorted(path.name for path in data.glob("shar/*")) == ["train", "train.json"]


@pytest.mark.slow
def test_two_ranks_of_two_workers_resume_to_the_same_weights(sharded, tmp_path):
    flags = ("--num-workers", 2, "--num-epochs", 2, "--warm-step", 0)  # with SpecAugment from the first step
    _, whole = train(sharded, tmp_path / "whole", *flags, world_size=2)
    assert Counter(whole) == dict.fromkeys(cuts(sharded), 2)
    train(sharded, tmp_path / "resumed", *flags, world_size=2, stop_at=3, code=1)
    log, resumed = train(sharded, tmp_path / "resumed", *flags, world_size=2)
    assert "Resuming from" in log
    assert resumed == whole
    assert_same_weights(*(weights(tmp_path / name / "epoch-2.pt") for name in ("whole", "resumed")))


@pytest.mark.slow
def test_an_epoch_resumes_on_other_ranks_without_repeats(sharded, tmp_path):
    train(sharded, tmp_path, world_size=2, stop_at=3, code=1)
    _, names = train(sharded, tmp_path, "--num-workers", 1)
    assert sorted(names) == list(cuts(sharded))


@pytest.mark.slow
def test_the_guards_and_the_limits_apply(data, tmp_path):
    spoil(data, "train", n1=b.two_supervisions, n2=b.features_gone, n3=b.too_much_text, n4=b.tiny_cut)
    assert "has changed since its shards were written" in train(data, tmp_path / "exp", code=1)[0]
    assert "train-002 has features that cannot be stored" in run("shar", "--data-dir", data).err
    log, _ = train(data, tmp_path / "exp")
    codes = ["several_supervisions", "unreadable", "infeasible", "too_short"]
    assert blamed(tmp_path / "exp") == {f"train-00{n}": code for n, code in enumerate(codes, start=1)}
    assert "Trained on 86 utterances" in log


@pytest.mark.slow
def test_a_truncated_shard_is_reported_and_counts_against_the_budget(data, tmp_path):
    truncate(data / "shar/train/features.000001.tar")
    log, _ = train(data, tmp_path / "strict", code=1)
    assert "shard_damaged" in log
    assert "raise --max-rejected" in log
    log, names = train(data, tmp_path / "exp", "--max-rejected", 0.5, world_size=2)
    lost = blamed(tmp_path / "exp")
    assert set(lost.values()) == {"shard_damaged"}
    assert lost.keys() < set(ids_in(data / "shar/train/cuts.000001.jsonl.gz"))
    assert sorted([*names, *lost]) == list(cuts(data))
    assert f"features.000001.tar breaks off after {20 - len(lost)} of its 20 cuts. That costs {len(lost)} utt" in log


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: (d / "train.json").unlink(), "recipe-guard prepare --shar true"),
        (lambda d: [path.unlink() for path in d.glob("train/*.000004.*")], "cuts.000004.jsonl.gz is missing"),
        (lambda d: swap(*(d / f"train/features.00000{n}.tar" for n in (0, 1))), "does not belong to"),
        (lambda d: [shutil.copy(p, str(p).replace("000001", "000002")) for p in d.glob("train/*01.*")], "has changed"),
    ],
)
@pytest.mark.slow
def test_wrong_shards_stop_the_run_before_it_trains(data, tmp_path, change, message):
    change(data / "shar")
    log, names = train(data, tmp_path / "exp", code=1)
    assert message in log
    assert not names


@pytest.mark.slow
def test_prepare_sh_shards_perturbed_cuts_and_ids_that_look_like_paths(tmp_path):
    source = speech_dir(tmp_path / "train", 6)
    odd = ["./a", "b//c.wav", "/d/e", "f/", "g.h", "é" * 120]
    for name in odd:
        b.append(source, wav_scp=f"{name} {source}/train-000.wav", text=f"{name} GO")
    script("prepare.sh", "--train", source, "--shar", "true", "--perturb-speed", "true", cwd=tmp_path)
    _, names = train(tmp_path / "data", tmp_path / "exp")
    assert sorted(names) == sorted(n + suffix for n in ledger(tmp_path / "data") for suffix in ("", "_sp0.9", "_sp1.1"))


def prepare_shar(data, *sources, shar="true"):
    common = ("--data-dir", data, "--max-rejected", 1)
    stages = [("import", *sources), ("fbank", "--shar", shar), ("bpe",), ("limits",), ("shar",)]
    return "".join(run(*stage, *common).text for stage in stages)


def their_cuts(prepared, split="train"):
    """With ids of their own, as lhotse's cuts usually have."""
    return [cut.with_id(f"cut-{cut.id}") for cut in cuts(prepared, split).values()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("field", [{"features": "lilcom"}, {"recording": "flac"}], ids=["features", "audio"])
@pytest.mark.slow
def test_lhotses_shards_are_trained_on_where_they_lie(prepared, tmp_path, field):
    theirs, data = their_cuts(prepared), tmp_path / "data"
    first, half = theirs[0].supervisions[0], int(theirs[0].duration * 50) / 100
    theirs[0].supervisions = [fastcopy(first, duration=half), fastcopy(first, id="second", start=half, duration=half)]
    theirs[1].supervisions = []
    source = write_shar(tmp_path / "train", theirs, [50, 7, 33], **field)
    test = write_shar(tmp_path / "test", their_cuts(prepared, "test"), [5, 7], **field)
    before = contents(source)
    prepare_shar(data, "--train", source, "--test", test)

    rows = ledger(data) | ledger(data, "dev")
    assert len(rows) == 91
    assert (rows["second"]["code"], rows["cut-train-001"]["code"]) == ("several_supervisions", "no_supervision")
    copied = {cut.id for cut in CutSet.from_shar(in_dir=data / "shar/train")}
    assert copied == {"train-000", "second"} - ledger(data, "dev").keys()
    for name, cut in cuts(data, "test").items():
        np.testing.assert_allclose(cut.load_features(), cuts(prepared, "test")[name].load_features(), atol=0.1)

    log, names = train(data, tmp_path / "exp", "--num-workers", 2, "--max-rejected", 1)
    assert sorted(names) == [name for name, row in ledger(data).items() if row["status"] != "rejected"]
    assert f"Trained on {len(names)} utterances" in log
    assert "Not ranked" not in run("suspects", cwd=tmp_path).err
    table, originals = CutTable.read(data / "fbank/cuts_train.jsonl.gz"), cuts(prepared)
    for row in (60, 10, 55):  # out of their order, as `suspects` reads them
        expected = originals[table.ids[row]].load_features()
        np.testing.assert_allclose(load_features(build_cut(table.cut(row))), expected, atol=0.1)
    assert contents(source) == before
    assert "Pass --shar true" in run("train", "--data-dir", data, "--exp-dir", tmp_path / "plain", code=2).err


def _keep_first_batch(path):
    import torch

    from recipe_guard.guards.guard import Guard

    def keep(_, batch):
        torch.save(batch, path)
        os._exit(0)

    Guard.step = keep


@pytest.mark.slow
def test_fbank_on_the_fly_is_that_of_stage_1(prepared, tmp_path):
    import torch

    theirs = CutSet(their_cuts(prepared, "dev")).drop_features().resample(8000)
    narrow = theirs.compute_and_store_features(Fbank(FbankConfig(8000, num_filters=40)), tmp_path / "feats")
    source = write_shar(tmp_path / "train", narrow, [9, 7], recording="flac", features="lilcom")
    prepare_shar(tmp_path / "copied", "--train", source, shar="false")
    assert "16 cuts stay in your 2 shards" in prepare_shar(tmp_path / "data", "--train", source)
    leaving = partial(_keep_first_batch, tmp_path / "batch.pt")  # which the watchdog takes for a crash
    run("train", *QUICK, "--max-restarts", 0, cwd=tmp_path, setup=leaving, code=1)
    batch, stored = torch.load(tmp_path / "batch.pt"), cuts(tmp_path / "copied")
    for name, features, frames in zip(
        batch["cut_ids"], batch["inputs"], batch["supervisions"]["num_frames"], strict=True
    ):
        np.testing.assert_allclose(features[:frames], stored[name].load_features(), atol=2**-5)


@pytest.mark.slow
def test_features_that_were_added_to_the_shards_later_are_used(prepared, tmp_path):
    source = write_shar(tmp_path / "train", their_cuts(prepared, "dev"), [9, 7], features="numpy")
    for path in source.glob("cuts.*"):
        write_jsonl(path, [{key: cut[key] for key in cut if key != "features"} for cut in read_jsonl(path)])
    prepare_shar(tmp_path / "data", "--train", source)
    assert "Trained on 16 utterances" in train(tmp_path / "data", tmp_path / "exp")[0]


def test_import_enters_what_a_truncated_shard_cost_in_the_ledger(prepared, tmp_path):
    source = write_shar(tmp_path / "train", their_cuts(prepared, "dev"), [8, 8], recording="flac")
    truncate(source / "recording.000001.tar", 0.6)
    assert "breaks off" in run("import", "--train", source, cwd=tmp_path, code=1).err
    lost = verdicts(tmp_path / "data")
    assert set(lost.values()) == {"shard_damaged"}
    assert list(lost) == [f"dev-{number:03d}" for number in range(16 - len(lost), 16)]


def test_the_users_own_folders_are_safe(prepared, data, tmp_path):
    assert "is an input" in run("import", "--train", data / "shar/train", "--data-dir", data, code=2).err
    other = shutil.copytree(prepared, tmp_path / "other", symlinks=True)
    (other / "shar/train").mkdir(parents=True)
    assert "which it did not make" in run("shar", "--data-dir", other, code=2).err


def test_a_field_that_the_user_adds_to_our_shards_is_kept(data):
    (labels := data / "shar/train/labels.000000.jsonl").write_text("{}\n")
    run("shar", "--data-dir", data, "--shard-size", 50)
    assert labels.exists()
    assert len(list(labels.parent.iterdir())) == 5


@pytest.mark.slow
def test_a_shard_whose_files_all_break_off_does_not_vanish(prepared, data, tmp_path):
    source = write_shar(tmp_path / "theirs", their_cuts(prepared, "dev"), [8, 8], recording="flac")
    for path in (*source.glob("*.000001.*"), *data.glob("shar/train/*.000001.*")):
        path.write_bytes(b"")
    assert "both break off" in run("import", "--train", source, "--data-dir", tmp_path / "new", code=1).err
    assert "rejected 20 of 90 utterances" in train(data, tmp_path / "exp", code=1)[0]


def test_a_supervision_that_reaches_into_another_cut_is_taken_once(prepared, tmp_path):
    first, second, *rest = their_cuts(prepared, "dev")
    overlap = fastcopy(second.supervisions[0], start=first.duration - 0.2, recording_id=first.recording_id)
    both = fastcopy(first, supervisions=[*first.supervisions, overlap])
    run(
        "import",
        "--train",
        write_shar(tmp_path / "theirs", [both, second, *rest], [16], recording="flac"),
        cwd=tmp_path,
    )
    assert len(ledger(tmp_path / "data")) == 16
    assert verdicts(tmp_path / "data") == {"dev-000": "several_supervisions"}


def test_cuts_in_shards_and_ordinary_ones_may_share_a_manifest(prepared, tmp_path):
    everything = their_cuts(prepared, "dev")
    prepare_shar(tmp_path / "first", "--train", write_shar(tmp_path / "theirs", everything[:8], [8], recording="flac"))
    mixed = [*read_jsonl(tmp_path / "first/fbank/cuts_train.jsonl.gz"), *(cut.to_dict() for cut in everything[8:])]
    write_jsonl(tmp_path / "mixed.jsonl", mixed)
    prepare_shar(tmp_path / "second", "--train", tmp_path / "mixed.jsonl", shar="false")
    assert len(cuts(tmp_path / "second")) == 16
