import gc
import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import soxr
import torch
import webvtt
from builders import RATE, WORDS_MODEL, causal_words_model, speak, wav
from commands import run, start, wait_until
from speech import spoken

from recipe_guard import RecipeError, Recognizer, Transcript
from recipe_guard.common.files import read_json, write_json
from recipe_guard.decode.options import METHODS
from recipe_guard.deploy.base_model import wind_back
from recipe_guard.deploy.loading import load_model
from recipe_guard.deploy.stream import TranscriptSoFar
from recipe_guard.experiment.finetuning import Finetuning

PAUSE = np.random.default_rng(0).normal(0, 0.002, 2 * RATE)
TWO_UTTERANCES = np.concatenate([speak("GO LEFT"), PAUSE, speak("STOP YES RIGHT")])


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    return causal_words_model(tmp_path_factory.mktemp("causal"))


@pytest.fixture(scope="module")
def recognizer(exp):
    return Recognizer(exp)


def feed(stream, samples, size=RATE // 10, rate=RATE):
    """Every transcript so far, and last that of the whole."""
    return [*(stream.accept(samples[at : at + size], rate) for at in range(0, len(samples), size)), stream.finish()]


def ended(transcripts):
    return [utterance for each in transcripts for utterance in each.ended]


@pytest.mark.parametrize("rate", [RATE, 8000, 44100])
def test_nothing_depends_on_the_size_of_the_pieces(recognizer, rate):
    samples = soxr.resample(TWO_UTTERANCES, RATE, rate)
    results = [ended(feed(recognizer.stream(), samples, size, rate)) for size in (len(samples), rate // 2, 97)]
    assert results[0] == results[1] == results[2]
    assert len(results[0]) == 2


def test_words_come_as_they_are_spoken_and_a_pause_ends_an_utterance(recognizer):
    so_far = feed(recognizer.stream(), TWO_UTTERANCES)
    assert all(isinstance(each, Transcript) for each in so_far)
    assert so_far[-1].text == "GO LEFT STOP YES RIGHT"
    assert [each.text for each in ended(so_far)] == ["GO LEFT", "STOP YES RIGHT"]
    for count, word in enumerate(so_far[-1].words[:-1], start=1):
        piece = next(number for number, each in enumerate(so_far, start=1) if len(each.words) >= count)
        assert word.start < piece / 10 < word.end + 0.8
    in_the_pause, after_it = so_far[15], so_far[28]
    assert (in_the_pause.text, in_the_pause.current.text) == ("GO LEFT", "GO LEFT")
    assert (after_it.text, after_it.current.text) == ("GO LEFT", "")
    assert len(ended(feed(recognizer.stream(pause=3), TWO_UTTERANCES))) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("method", METHODS)
def test_a_stream_gives_what_decoding_gives(exp, method, device):
    recognizer = Recognizer(exp, decoding_method=method, device=device)
    clips = [speak("YES GO GO LEFT STOP")[:length] for length in (0, 3, 5000, 11_357, 20_480, 10 * RATE)]
    for clip, decoded in zip(clips, recognizer.transcribe(clips), strict=True):
        streamed = feed(recognizer.stream(), clip)[-1]
        assert streamed.text == decoded.text
        for ours, theirs in zip(streamed.words, decoded.words, strict=True):
            assert (ours.start, ours.end) == (theirs.start, theirs.end)
            assert ours.confidence == pytest.approx(theirs.confidence, abs=0.002)


@pytest.mark.parametrize("method", ["modified_beam_search", "ctc-decoding"])
def test_hotwords_guide_a_stream(exp, method):
    recognizer = Recognizer(exp, decoding_method=method, hotwords=["LEFT"], context_score=-100)
    first, second = ended(feed(recognizer.stream(), TWO_UTTERANCES))
    assert first.text == recognizer.transcribe(speak("GO LEFT")).text != "GO LEFT"
    assert second.text == "STOP YES RIGHT"


@pytest.mark.parametrize("method", ["greedy_search", "modified_beam_search"])
def test_speech_without_a_pause_is_cut_between_words(exp, method):
    words, samples, edges = spoken(70)
    recognizer = Recognizer(exp, decoding_method=method)
    so_far = feed(recognizer.stream(), samples, RATE)
    assert so_far[-1].text.split() == words
    assert max(each.words[-1].end - each.words[0].start for each in ended(so_far)) < 20 < edges[-1]
    middles = [(word.start + word.end) / 2 for word in so_far[-1].words]
    assert np.array_equal(np.searchsorted(edges, middles) - 1, range(len(words)))
    assert recognizer.transcribe(samples).words == so_far[-1].words
    read_on_the_way = [each.words for each in so_far[:15]]  # each builds on the one before
    assert read_on_the_way[-1] == recognizer.stream().accept(samples[: 15 * RATE]).words


@pytest.mark.slow
def test_memory_stays_flat_in_speech_and_in_silence(recognizer):
    stream, held = recognizer.stream(keep_words=False), []
    minute = np.concatenate([np.tile(speak("GO LEFT YES"), 30)[: 32 * RATE], np.tile(PAUSE, 16)])
    tracemalloc.start()
    try:
        for _ in range(3):
            count = len(stream.accept(minute).words)
            stream.accept(minute[-1:])
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert 50 < count < 90
    assert held[2] - held[1] < 8000  # the words of one round take more


def test_streams_share_a_model_across_threads(recognizer):
    clips = [spoken(8, seed)[1] for seed in range(3)]
    with ThreadPoolExecutor(len(clips)) as pool:
        together = list(pool.map(lambda clip: feed(recognizer.stream(), clip)[-1], clips))
    assert together == [feed(recognizer.stream(), clip)[-1] for clip in clips]


def test_pieces_come_in_any_form_and_a_bad_one_costs_nothing(recognizer):
    go, left, stop = (speak(word) for word in ("GO", "LEFT", "STOP"))
    stream, stereo = recognizer.stream(), np.stack([left, left / 2])
    stream.accept((go * 32768).astype(np.int16))
    with pytest.raises(RecipeError, match=r"The piece .*must be finite"):
        stream.accept(np.full(100, np.nan))
    for piece in (stereo[:, :-1], stereo[:, -1:], stereo[:, :0]):
        stream.accept(torch.tensor(piece))
    stream.accept(soxr.resample(stop, RATE, 48000), sample_rate=48000)
    assert stream.finish().text == stream.finish().text == "GO LEFT STOP"
    with pytest.raises(RecipeError, match="finished"):
        stream.accept(go)


def test_a_model_that_is_not_causal_says_how_to_train_one():
    with pytest.raises(RecipeError, match="-- --causal true"):
        Recognizer(WORDS_MODEL / "exp").stream()


def test_a_base_that_is_not_causal_is_not_scored_as_if_it_were(exp, tmp_path):
    tuned = causal_words_model(tmp_path / "tuned")
    model = load_model(tuned)
    for base, is_scored in ((exp, True), (WORDS_MODEL / "exp", False)):
        write_json(tuned / "made_from.json", {"base": Finetuning(base).base(tuned)})
        assert bool(wind_back(model, tuned)) == is_scored


@pytest.mark.slow
def test_a_model_is_made_causal_and_its_export_streams_here_and_in_sherpa_onnx(exp, prepared, tmp_path):
    folders = "--data-dir", prepared, "--exp-dir", tmp_path
    base = "--finetune-from", WORDS_MODEL / "exp", "--new-tokenizer", "true"
    run("train", *folders, *base, "--causal", "true", "--num-epochs", 1, "--tensorboard", "false")
    assert read_json(tmp_path / "run.json")["model_settings"]["causal"]
    assert "holds a model that is causal" in run("train", *folders, "--causal", "false", code=1).err

    run("export", "--data-dir", prepared, "--exp-dir", exp, "--out-dir", export := tmp_path / "export")
    record = read_json(export / "export.json")
    assert record["status"] == "proven"
    assert [(each["head"], each["equal"] >= 11) for each in record["comparisons"]] == [
        ("transducer", True),
        ("ctc", True),
    ]
    assert [each.text for each in ended(feed(Recognizer(export).stream(), TWO_UTTERANCES))] == [
        "GO LEFT",
        "STOP YES RIGHT",
    ]


def read_from(path):
    os.dup2(os.open(path, os.O_RDONLY), 0)


def transcribe(exp, path, *flags, code=0):
    return run("transcribe", "--exp-dir", exp, *flags, "-", setup=partial(read_from, path), code=code)


def test_a_pipe_gives_words_before_it_closes(exp, tmp_path):
    """With a header that claims no samples, and in writes that split them."""
    content = bytearray(wav(tmp_path / "a.wav", TWO_UTTERANCES).read_bytes())
    content[40:44] = bytes(4)
    os.mkfifo(pipe := tmp_path / "pipe")
    process = start("transcribe", "--exp-dir", exp, "--format", "json", "-", setup=partial(read_from, pipe))
    with pipe.open("wb", buffering=0) as writer:
        for at in range(0, len(content), 3001):
            writer.write(content[at : at + 3001])
        wait_until(lambda: "STOP" in process.read("out"))
    rows = [json.loads(line) for line in process.wait().expecting(0).out.splitlines()]
    assert [row["text"] for row in rows if row["final"]] == ["GO LEFT", "STOP YES RIGHT"]
    assert rows[-1]["words"][0]["start"] == pytest.approx(3.1, abs=0.3)


@pytest.mark.slow
def test_standard_input_in_each_form_and_format(exp, tmp_path):
    at_48k = soxr.resample(TWO_UTTERANCES, RATE, 48000)
    (tmp_path / "raw").write_bytes((at_48k * 32768).astype("<i2").tobytes())
    assert transcribe(exp, tmp_path / "raw", "--sample-rate", 48000).out == "GO LEFT\nSTOP YES RIGHT\n"

    stereo = wav(tmp_path / "stereo.wav", np.stack([at_48k] * 2, 1), 48000, subtype="FLOAT").read_bytes()
    tagged = stereo + b"LIST\x08\0\0\0" + b"\x7f" * 8  # as samples, these would be far too loud
    (tmp_path / "tagged.wav").write_bytes(b"RIFF" + (len(tagged) - 8).to_bytes(4, "little") + tagged[8:])
    (tmp_path / "a.srt").write_text(transcribe(exp, tmp_path / "tagged.wav", "--format", "srt").out)
    assert [cue.text for cue in webvtt.from_srt(tmp_path / "a.srt").captions] == ["GO LEFT", "STOP YES RIGHT"]
    assert "\n2\n" in (tmp_path / "a.srt").read_text()

    rows = transcribe(exp, wav(tmp_path / "a.flac", TWO_UTTERANCES), "--format", "ctm").out.splitlines()
    assert [row.split()[4] for row in rows] == ["GO", "LEFT", "STOP", "YES", "RIGHT"]
    assert "Standard input is empty" in transcribe(exp, os.devnull, code=1).err
    assert "no other file" in transcribe(exp, os.devnull, tmp_path / "a.flac", code=2).err


def test_utterances_are_joined_as_their_script_is_written():
    utterances = [Transcript(text, []) for text in ("你好。", "走吧", "はい", "GO", "LEFT", "네", "가요", "ไม่", "ไป")]
    assert TranscriptSoFar(utterances, 0, lambda: Transcript("", [])).text == "你好。走吧はい GO LEFT 네 가요 ไม่ไป"
