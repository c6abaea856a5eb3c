"""Training on two corpora with weights of 1 and 3: from manifests, from Shar, and under an icefall recipe."""

import shutil
from collections import Counter

import pytest
from builders import cuts, features_gone, speech_dir
from in_process import prepare, run
from lhotse import CutSet
from plugin.scripts import train_toy, two_ranks
from report.pages import report
from shards import ids_in, train, truncate, write_shar

from recipe_guard.common.files import read_jsonl, write_jsonl

BOOKS, CALLS = 60, 20  # utterances, whose ids collide. An epoch has 20 of the books, and each call three times


@pytest.fixture(scope="module")
def mixed(once, prepared):
    """A Kaldi directory and Shar. `copied` has features of both; in `in_place`, the calls stay in their shards."""

    def build(folder):
        books = speech_dir(folder / "books/train", BOOKS)
        calls = [cut.with_id(f"train-{n:03d}") for n, cut in enumerate(list(cuts(prepared).values())[-CALLS:])]
        for cut in calls:
            cut.supervisions[0].id = cut.id
        shards = write_shar(folder / "calls/train", CutSet(calls), [8, 8, 4], features="lilcom")
        sources = "--train", books, "--train-weight", 1, "--train", shards, "--train-weight", 3
        for name, shar in ("copied", "false"), ("in_place", "true"):
            stages = [("fbank", "--shar", shar), "bpe", "limits", "shar"]
            prepare(folder / name, *sources, "--dev", prepared.parent / "dev", stages=stages)

    return once("mixed", build)


def assert_drawn_by_weight(names, epochs):
    uses = Counter(names)
    assert {uses.pop(f"calls/train-{n:03d}") for n in range(CALLS)} == {3 * epochs}
    assert all(name.startswith("books/") for name in uses)
    assert Counter(uses.values()) == {1: CALLS * epochs}


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "shar", "ranks_after"), [("copied", "false", 2), ("in_place", "true", 1)])
def test_the_ratio_holds_on_two_ranks_and_across_a_resumption(mixed, tmp_path, folder, shar, ranks_after):
    flags = mixed / folder, tmp_path, "--shar", shar, "--num-epochs", 2
    _, names = train(*flags, world_size=2, stop_at=3, code=1)
    assert 0 < len(names) < BOOKS + CALLS
    log, names = train(*flags, world_size=ranks_after)
    assert_drawn_by_weight(names, epochs=2)
    assert "Drawn: 40 (25.0%) from books, 120 (75.0%) from calls." in log
    flow = report(mixed / folder, tmp_path)["flow"]
    assert flow.index("train (books) Given 60") < flow.index("25% of") < flow.index("train (calls) Given 20")


@pytest.mark.slow
def test_an_icefall_recipe_draws_by_weight_on_two_ranks(mixed, tmp_path):
    train_toy(mixed / "copied", tmp_path, *two_ranks(), "--num-epochs", 2)
    assert_drawn_by_weight((tmp_path / "batches.txt").read_text().split(), epochs=2)


@pytest.mark.slow
def test_an_icefall_recipe_resumes_its_draws_and_does_not_pass_for_one_with_other_weights(mixed, tmp_path):
    data, exp = shutil.copytree(mixed / "copied", tmp_path / "data", symlinks=True), tmp_path / "exp"
    train_toy(data, exp, "--save-every-n", 3)
    listing = exp / "batches.txt"
    listing.write_text("".join(listing.read_text().splitlines(keepends=True)[:3]))
    train_toy(data, exp, "--start-batch", 3, "--num-epochs", 2)
    assert_drawn_by_weight(listing.read_text().split(), epochs=2)
    (data / "splits.json").write_text((data / "splits.json").read_text().replace("3.0", "1.0"))
    refusal = train_toy(data, exp, "--start-epoch", 3, "--num-epochs", 2, code=1).err
    assert "with --train-weight 0.25 for books, 0.75 for calls, not 0.5 for books" in refusal


@pytest.mark.slow
@pytest.mark.parametrize("feed", ["manifests", "shar", "icefall"])
def test_each_corpus_has_a_budget_of_its_own(mixed, tmp_path, feed):
    data, exp = shutil.copytree(mixed / "copied", tmp_path / "data", symlinks=True), tmp_path / "exp"
    if feed == "shar":
        run("shar", "--data-dir", data, "--shard-size", 5)
        shard = next(path for path in data.glob("shar/train/cuts.*") if ids_in(path)[0].startswith("calls/"))
        truncate(shard.with_name(f"features{shard.suffixes[0]}.tar"), 0.3)
    else:
        rows = list(read_jsonl(data / "fbank/cuts_train.jsonl.gz"))
        for cut in [cut for cut in rows if cut["id"].startswith("calls/")][:3]:
            features_gone(cut, data)
        write_jsonl(data / "fbank/cuts_train.jsonl.gz", rows)
    budget = "--max-rejected", 0.1  # of the two together, it would allow 8
    if feed == "icefall":
        log = train_toy(data, exp, guards=budget, code=1).err
    else:
        log, _ = train(data, exp, *budget, "--shar", feed == "shar", code=1)
    assert "train (calls): rejected" in log
    assert "of 20 utterances" in log
