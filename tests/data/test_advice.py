import pytest
from builders import kaldi_dir, wav
from commands import prepare

from recipe_guard.scoring.coverage import Coverage


def advice(tmp_path, texts, *flags):
    audio = wav(tmp_path / "a.wav")
    lines = [f"u{number} {text}" for number, text in enumerate(texts)]
    source = kaldi_dir(tmp_path / "train", wav_scp=[f"{line.split()[0]} {audio}" for line in lines], text=lines)
    log = prepare(tmp_path / "data", "--train", source, "--dev", source, *flags, stages=("fbank", "bpe"))
    kinds = ("Mixed case", "Punctuation", "Digits", "Invisible characters")
    return {kind: line for kind in kinds for line in log.splitlines() if f"WARNING {kind}:" in line}


def test_each_warning_has_an_example_and_a_flag_that_helps(tmp_path):
    texts = ["go left", "Go, then stop.", "take 3.5 steps"]
    found = advice(tmp_path, texts)
    assert "1 of 3 transcripts of train" in found["Mixed case"]
    assert all(part in found["Punctuation"] for part in ("u1", "train/wav.scp:2", "Go, then", "--normalize-text"))
    assert "--exclude" in found["Digits"]
    assert list(advice(tmp_path, texts, "--normalize-text", "lower")) == ["Digits"]


@pytest.mark.parametrize(
    "texts",
    [["DON'T GO", "TWENTY-ONE <SPOKEN_NOISE> [LAUGH] BOYS'"], ["go <UNK> left", "[NOISE] col·legi", "零一二"]],
    ids=["upper", "lower"],
)
def test_usual_transcripts_get_no_warning(tmp_path, texts):
    assert advice(tmp_path, texts) == {}


def test_characters_that_cannot_be_seen_are_named(tmp_path):
    texts = ["go left", "go ri\u00adght\u200e"]
    assert "go ri<U+00AD>ght<U+200E>" in advice(tmp_path, texts)["Invisible characters"]
    assert advice(tmp_path, texts, "--normalize-text", "lower") == {}


def test_a_test_set_without_transcripts_is_warned_of(tmp_path):
    source = kaldi_dir(tmp_path / "set", wav_scp=[f"{n} {wav(tmp_path / 'a.wav')}" for n in "ab"], text=["a GO", "b"])
    said = prepare(tmp_path / "data", "--train", source, "--test", source, stages=())
    assert "test has 1 utterance with an empty transcript: b" in said


@pytest.mark.parametrize(("hypothesis", "is_warned_of"), [("GO LEFT", True), ("go right", False), ("", False)])
def test_a_score_across_cases_is_warned_of(caplog, hypothesis, is_warned_of):
    Coverage("test", {"a": "go left"}).score({"a": hypothesis}, None, {})
    assert ("references are in lower case, and the hypotheses in upper case" in caplog.text) == is_warned_of
