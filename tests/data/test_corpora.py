"""Preparing several corpora as one train."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from builders import append, cuts, kaldi_dir, ledger, speak, speech_dir, verdicts, wav
from commands import script
from in_process import prepare, run

from recipe_guard.common.files import read_json, read_jsonl, write_jsonl
from recipe_guard.common.mixture import Mixture
from recipe_guard.data.layout import DataDir, corpus_names
from recipe_guard.data.overlap import shared_audio


def as_nemo(folder, change=str):
    """The same utterances under the same ids, in another form."""
    entries = (line.split(maxsplit=1) for line in (folder / "text").read_text().splitlines())
    rows = ({"audio_filepath": str(folder / f"{name}.wav"), "text": change(text)} for name, text in entries)
    write_jsonl(folder.parent / "train.jsonl", rows)
    return folder.parent / "train.jsonl"


@pytest.fixture
def sources(tmp_path):
    """Every id of the smaller is one of the larger's too."""
    books, calls = speech_dir(tmp_path / "books/train", 60), speech_dir(tmp_path / "calls/train", 20)
    for path in calls.glob("*.wav"):
        wav(path, speak("GO STOP", int(path.stem[-3:])))
    return books, as_nemo(calls)


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("an4/train digits/data/train", "an4 digits"),
        ("LibriSpeech/train-clean-100 calls/cuts_train.jsonl.gz", "train-clean-100 calls"),
        ("cv/en/train.tsv mls/en/train de", "cv-en mls-en de"),
        ("x/train.tsv x/train.csv x-1", "x-1-1 x-2 x-1-3"),
    ],
)
def test_corpora_get_short_and_different_names(tmp_path, paths, names):
    paths = [tmp_path / path for path in paths.split()]
    for path in filter(lambda path: path.suffix, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert corpus_names(paths) == names.split()


def test_ids_cannot_collide_and_each_corpus_holds_out_what_it_would_alone(sources, tmp_path):
    books, calls = sources
    log = prepare(data := tmp_path / "data", "--train", books, "--train", calls)
    assert Counter(row["corpus"] for row in ledger(data).values()) == {"books": 57, "calls": 19}
    assert set(cuts(data)) == set(ledger(data)) > {"books/train-000", "calls/train-000"}
    assert "train (calls): kept 19 utterances" in log
    assert "differ" not in log

    run("import", "--train", books, "--data-dir", alone := tmp_path / "alone")
    assert {f"books/{name}" for name in ledger(alone, "dev")} < set(ledger(data, "dev"))
    assert read_json(alone / "splits.json") == {"splits": ["train", "dev"]}
    assert "corpus" not in ledger(alone)["train-000"]

    assert "nothing to do" in run("import", "--train", calls, "--train", books, "--data-dir", data).err
    run("import", "--train", calls, "--train-weight", 3, "--train", books, "--train-weight", 1, "--data-dir", data)
    assert DataDir(data).corpora() == {"books": 1, "calls": 3}
    other_weights = "--given", "--train-weight", 1, "--given", "--train-weight", 3
    assert "another --train-weight" in run("check-skipped", "import", "--data-dir", data, *other_weights, code=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train a --train b --train-weight 1", "2 of --train and 1 of --train-weight"),
        ("--train a --train b --train-weight 1 --train-weight 0", "Invalid value for '--train-weight'"),
        ("--train a --train b/../a", "names one source twice"),
    ],
)
def test_bad_usage(tmp_path, flags, message):
    for name in "ab":
        (tmp_path / name).mkdir()
    assert message in run("import", *flags.split(), cwd=tmp_path, code=2).err


def test_a_large_corpus_does_not_hide_a_small_broken_one(sources, tmp_path):
    books, calls = sources
    for number in range(3):  # under 5% of the two together
        (calls.parent / f"train/train-00{number}.wav").unlink()
    done = run("import", "--train", books, "--train", calls, "--data-dir", tmp_path / "data", code=1)
    assert "train (calls): rejected 3 of 19 utterances" in done.err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (str.lower, "differ in case: books is in upper case, calls is in lower case"),
        ("{}.".format, "differ in punctuation, which their transcripts have in 0% of books, 100% of calls"),
    ],
)
def test_unlike_text_is_pointed_out_until_it_is_normalised(sources, tmp_path, change, message):
    flags = "--train", sources[0], "--train", as_nemo(tmp_path / "calls/train", change), "--data-dir", tmp_path / "data"
    assert message in (log := run("import", *flags).err)
    assert log.count("corpora differ") == 1
    assert "corpora differ" not in run("import", *flags, "--normalize-text", "upper").err


def test_exclude_needs_the_corpus_only_for_an_id_that_two_have(sources, tmp_path):
    prepare(data := tmp_path / "data", "--train", sources[0], "--train", sources[1], stages=["fbank", "bpe"])
    (listing := tmp_path / "ids").write_text("calls/train-001\ntrain-030\n")
    assert "do not have" not in run("limits", "--data-dir", data, "--exclude", listing).err
    assert verdicts(data) | verdicts(data, "dev") == dict.fromkeys(["calls/train-001", "books/train-030"], "excluded")
    listing.write_text("train-001\n")
    refusal = run("limits", "--data-dir", data, "--exclude", listing, code=2).err
    assert "Write books/train-001 or calls/train-001" in refusal


def test_what_is_usual_in_a_small_corpus_is_within_the_limits(sources, tmp_path):
    pause = np.random.default_rng(0).normal(0, 0.002, 16000 * 12)
    audio = [f"s{n} {wav(tmp_path / f'slow/{n}.wav', np.concatenate([speak('GO', n), pause]))}" for n in range(3)]
    slow = kaldi_dir(tmp_path / "slow", wav_scp=audio, text=[f"s{n} GO" for n in range(3)])
    prepare(data := tmp_path / "data", "--train", sources[0], "--train", slow)
    assert verdicts(data) == {}
    assert read_json(data / "limits.json")["min_tokens_per_second"]["derived"].startswith("in slow, ")


def test_a_lossy_copy_of_a_test_utterance_is_found_under_its_own_id(sources, tmp_path):
    books, calls = sources
    heard = speak("RIGHT YES LEFT", 7)
    test = kaldi_dir(tmp_path / "test", wav_scp=[f"t {wav(tmp_path / 't.wav', heard)}"], text=["t RIGHT YES LEFT"])
    for name, file, samples in ("t", "t.mp3", heard), ("sp0.9-t", "slower.wav", speak("GO GO GO")):
        append(books, wav_scp=f"{name} {wav(books / file, samples)}", text=f"{name} RIGHT YES LEFT")
    dev = speech_dir(tmp_path / "dev", 1)
    prepare(
        data := tmp_path / "data", "--train", books, "--train", calls, "--dev", dev, "--test", test, stages=["fbank"]
    )
    assert verdicts(data) == dict.fromkeys(["books/t", "books/sp0.9-t"], "audio_in_test")
    run("fbank", "--data-dir", data, "--allow-overlap", "true")
    assert shared_audio(DataDir(data), "test", DataDir(data)) == {"t": "books/t"}


def mixture_of(sizes, weights):
    mixture = Mixture(dict(zip("ab", weights, strict=True)))
    for row, name in enumerate(name for name, size in zip("ab", sizes, strict=True) for _ in range(size)):
        mixture.add(row, f"{name}/{row}", 2.0)
    return mixture


@pytest.mark.parametrize(
    ("sizes", "weights", "draws"),
    [
        ((70, 30), (None, None), [70, 30]),
        ((70, 30), (1, 3), [25, 75]),
        ((70, 30), (0.75, 0.25), [75, 25]),
        ((1000, 10), (1, 1), [40, 40]),  # four passes at most
        ((70, 30), (1e-9, 1), [1, 100]),
    ],
)
def test_a_weight_is_a_share_of_each_epoch_and_a_corpus_is_used_evenly(sizes, weights, draws):
    mixture, uses = mixture_of(sizes, weights), np.zeros(sum(sizes))
    assert mixture.stretch == pytest.approx(sum(draws) / sum(sizes))
    for epoch in range(1, 30):
        streams = mixture.streams(epoch, seed=-1)
        assert list(map(len, streams)) == draws
        np.add.at(uses, np.concatenate(streams), 1)
        assert [own.sum() for own in np.split(uses, sizes[:1])] == [count * epoch for count in draws]
        assert max(np.ptp(own) for own in np.split(uses, sizes[:1])) <= 1


@pytest.mark.slow
def test_mini_librispeech_is_split_by_speaker_and_needs_only_train_clean_5(tmp_path):
    for part, speaker in [("train-clean-5", 19), ("train-clean-5", 32), ("train-clean-5", 669), ("later", 84)]:
        wav(tmp_path / f"mini/{part}/{speaker}/7/{speaker}-7-0000.flac", speak("GO", speaker))
        Path(tmp_path, f"mini/{part}/{speaker}/7/{speaker}-7.trans.txt").write_text(f"{speaker}-7-0000 GO\n")

    def imported():
        script("prepare.sh", "--recipe", "mini_librispeech", "--corpus-dir", "mini", "--stop-stage", 0, cwd=tmp_path)
        data = DataDir(tmp_path / "data")
        return {split: [cut["id"] for cut in read_jsonl(data.imported_cuts(split))] for split in data.splits()}

    splits = {"train": ["19-7-0000"], "dev": ["32-7-0000"], "test": ["669-7-0000"]}
    assert imported() == splits
    shutil.move(tmp_path / "mini/later", tmp_path / "mini/dev-clean-2")
    assert imported() == splits | {"dev-clean-2": ["84-7-0000"]}
