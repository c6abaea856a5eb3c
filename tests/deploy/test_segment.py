import re
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import RATE, WORDS_MODEL, kaldi_dir, ledger, wav
from commands import prepare, run
from hypothesis import given
from hypothesis import strategies as st
from speech import spoken

from recipe_guard import RecipeError
from recipe_guard.common.files import read_jsonl
from recipe_guard.data.options import ImportOptions
from recipe_guard.deploy.forced_alignment import EncodedRecording
from recipe_guard.deploy.loading import load_model
from recipe_guard.deploy.options import SegmentOptions
from recipe_guard.deploy.segmented_corpus import require_free
from recipe_guard.deploy.segmenting import cut_up, segment_corpus

MODEL = load_model(WORDS_MODEL / "exp")
TOKENIZER = MODEL.tokenizer


def segment(*arguments, code=0):
    return run("segment", "--exp-dir", WORDS_MODEL / "exp", *arguments, code=code)


def table(path):
    return {line.split()[0]: line.split()[1:] for line in path.read_text().splitlines()}


@pytest.mark.slow
def test_faults_are_listed_and_the_rest_is_a_corpus(tmp_path):
    words, samples, edges = spoken(120)
    written = [*words[:30], *words[36:80], "NEVER", "SAID", "GO", "HERE", *words[80:]]
    wav(tmp_path / "talk.wav", samples)
    source = kaldi_dir(tmp_path / "src", wav_scp=["talk cat talk.wav |"], text=[f"talk {' '.join(written)}"])
    done = segment("--max-segment-duration", 4, source, out := tmp_path / "out")
    assert "Kept 114 of 118 words" in done.out
    assert re.search("no token for .*'V'", done.err)

    missing, false = read_jsonl(out / "left_out.jsonl")
    assert (missing["code"], len(missing["heard"].split())) == ("not_written", 6)
    assert missing["start"] < edges[33] < missing["end"]
    assert (false["code"], false["text"], false["words_before"]) == ("not_spoken", "NEVER SAID GO HERE", 74)
    middles, texts = (edges[1:] + edges[:-1]) / 2, table(out / "text")
    for name, (_, *span) in table(out / "segments").items():
        start, end = map(float, span)
        assert end - start <= 4.001
        assert texts[name] == [word for word, at in zip(words, middles, strict=True) if start < at < end]
    prepare(tmp_path / "data", "--train", out, "--dev", out, stages=())
    assert {name for name, row in ledger(tmp_path / "data").items() if row["status"] == "kept"} == set(texts)


def test_a_long_segment_keeps_its_recordings_times_and_channel(tmp_path):
    words, samples, edges = spoken(20)
    path = wav(tmp_path / "call.wav", np.stack([0 * samples, samples], 1))
    files = {"segments": [f"side call {edges[8]} -1 1"], "utt2spk": ["side ann"], "wav_scp": [f"call {path}"]}
    source = kaldi_dir(tmp_path / "src", text=[f"side {', '.join(words[8:]).lower()}."], **files)
    assert "--normalize-text upper" in segment("--normalize-text", "false", source, tmp_path / "out", code=1).err
    segment("--max-segment-duration", 30, source, tmp_path / "out")
    ((name, (recording, start, end, channel)),) = table(tmp_path / "out/segments").items()
    assert (recording, channel, table(tmp_path / "out/spk2utt")) == ("call", "1", {"ann": [name]})
    assert (float(start), float(end)) == pytest.approx((edges[8], edges[-1]), abs=0.2)
    assert table(tmp_path / "out/text") == {name: words[8:]}


def test_a_bad_recording_costs_only_itself_and_the_source_is_safe(tmp_path):
    words, samples, _ = spoken(10)
    for name, audio in {"good": samples, "bad": samples, "blip": samples[:40], "quiet": np.zeros(RATE)}.items():
        wav(tmp_path / f"src/{name}.wav", audio)
        (tmp_path / f"src/{name}.txt").write_text(" ".join(words))
    (tmp_path / "src/bad.wav").write_text("<html>")
    assert "written over" in segment(tmp_path / "src", tmp_path / "src", code=2).err
    assert "Kept 10 of 40 words" in segment(tmp_path / "src", tmp_path / "out", code=1).err
    codes = {row["id"]: row["code"] for row in read_jsonl(tmp_path / "out/left_out.jsonl")}
    assert codes == {"bad": "audio_unreadable", "blip": "not_spoken", "quiet": "not_spoken"}


def talk(folder, name="talk", count=10):
    words, samples, _ = spoken(count)
    wav(folder / f"{name}.wav", samples).with_suffix(".txt").write_text(" ".join(words))
    return words


def segment_here(source, out, model=MODEL):
    require_free(source, out)
    return segment_corpus(model, source, out, ImportOptions(), SegmentOptions())


def test_a_run_that_fails_and_a_corrected_result_lose_nothing(tmp_path):
    talk(source := tmp_path / "src")
    segment_here(source, out := tmp_path / "out")
    before = {path: path.read_bytes() for path in out.glob("[!.]*")}
    talk(source, "other")
    (source / "talk.wav").write_bytes(b"")
    with pytest.raises(RecipeError, match="left as it is"):
        segment_here(source, out)
    assert {path: path.read_bytes() for path in out.glob("[!.]*")} == before

    talk(source)
    (out / "text").write_text("corrected")
    with pytest.raises(RecipeError, match="edited since"):
        segment_here(source, out)
    assert (out / "text").read_text() == "corrected"


def test_a_name_that_would_become_a_command_is_rejected(tmp_path):
    talk(tmp_path / "src")
    talk(tmp_path / "src", "a;touch x |\nb")
    with pytest.raises(RecipeError, match="1 of 2 transcripts"):
        segment_here(tmp_path / "src", tmp_path / "out")
    assert table(tmp_path / "out/wav.scp") == {"talk": [str(tmp_path / "src/talk.wav")]}
    assert [row["code"] for row in read_jsonl(tmp_path / "out/left_out.jsonl")] == ["bad_file_name"]


def test_a_command_that_is_no_decoder_does_not_run(tmp_path):
    source = kaldi_dir(tmp_path / "src", wav_scp=[f"a touch {tmp_path}/ran; cat a.wav |"], text=["a GO"])
    with pytest.raises(RecipeError, match="could not be used"):
        segment_here(source, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_without_a_ctc_head_the_transducer_aligns(tmp_path):
    words = talk(tmp_path / "src", count=60)
    (tmp_path / "src/talk.txt").write_text(" ".join([*words[:20], *words[25:45], *["GO"] * 5, *words[45:]]))
    segment_here(tmp_path / "src", tmp_path / "out", replace(MODEL, heads=("transducer",)))
    rows = read_jsonl(tmp_path / "out/left_out.jsonl")
    found = [(row["code"], len(row["text"].split()), len(row["heard"].split())) for row in rows]
    assert found == [("not_written", 0, 5), ("not_spoken", 5, 0)]


def stretches(written, heard, doubt=30.0):
    """Under a head that emits a token every fifth frame, and gives each other label `doubt` nats less."""
    best = np.zeros(5 * len(tokens := TOKENIZER.encode([heard])[0]) + 3, np.int32)
    best[2 : 5 * len(tokens) : 5] = tokens
    log_probs, model = (
        torch.where(torch.arange(len(TOKENIZER)) == torch.tensor(best)[:, None], 0.0, -float(doubt)),
        copy(MODEL),
    )
    model.ctc_log_probs = lambda encoded: encoded
    audio = EncodedRecording(model, log_probs, best, np.zeros(4 * len(best) + 5, np.float32))
    return list(cut_up(written, audio, SegmentOptions(2.0, 8.0)))


def test_a_word_that_the_model_only_doubts_is_kept():
    texts = "GO LEFT YES STOP GO", "GO LEFT RIGHT STOP GO"
    assert [each.heard for each in stretches(*texts, doubt=5)] == [None]
    assert [(each.written, each.heard) for each in stretches(*texts)][1] == ([" YES"], "RIGHT")


SENTENCES = st.lists(st.sampled_from(["GO", "STOP", "LEFT", "YES", "HOP"]), max_size=25)


@given(SENTENCES, SENTENCES, SENTENCES, SENTENCES)
def test_every_word_is_accounted_for_and_only_what_is_heard_is_kept(first, written, heard, last):
    written, heard = " ".join(first + written + last), " ".join(first + heard + last)
    found = stretches(written, heard)
    assert "".join(word for each in found for word in each.written).strip() == written
    assert (
        " ".join(each.heard if each.heard is not None else "".join(each.written) for each in found).split()
        == heard.split()
    )
    times = [time for each in found for time in (each.start, each.end)]
    assert times == sorted(times)
