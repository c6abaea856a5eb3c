import io
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import soxr
import torch
from builders import RATE, WORDS_MODEL, speak, wav
from hypothesis import given
from hypothesis import strategies as st
from speech import spoken

from recipe_guard import RecipeError, Recognizer, Transcript
from recipe_guard.common.feasibility import usual_output_frames
from recipe_guard.data.audio.fbank import fbank
from recipe_guard.data.audio.waveform import open_waveform
from recipe_guard.data.text.vocabulary import train_characters, train_tokenizer
from recipe_guard.decode.chunks import Chunking, JoinedPath
from recipe_guard.decode.options import METHODS
from recipe_guard.decode.token_path import TokenPath
from recipe_guard.deploy.loading import load_model
from recipe_guard.deploy.recognizer import read_chunks
from recipe_guard.deploy.transcript import spell_words

EXP = WORDS_MODEL / "exp"


@pytest.fixture(scope="module")
def recognizer():
    return Recognizer(EXP)


@pytest.fixture(scope="module")
def model():
    return load_model(EXP)


def test_audio_comes_in_any_usual_form(recognizer, tmp_path):
    samples = speak("GO LEFT STOP")
    stereo = np.stack([samples, samples / 2])
    path = wav(tmp_path / "a.flac", soxr.resample(samples, RATE, 44100), 44100)
    forms = [path, str(path), samples, torch.tensor(samples), (samples * 32768).astype(np.int16), stereo, stereo.T]
    assert [each.text for each in recognizer.transcribe(forms)] == ["GO LEFT STOP"] * len(forms)
    assert recognizer.transcribe(path).text == "GO LEFT STOP"
    at_48k = recognizer.transcribe(soxr.resample(samples, RATE, 48000), sample_rate=48000)
    assert [word.end for word in at_48k.words] == pytest.approx(
        [w.end for w in recognizer.transcribe(path).words], abs=0.05
    )


def test_a_file_may_be_bytes_or_open(recognizer, tmp_path):
    content = (path := wav(tmp_path / "a.flac", soxr.resample(speak("YES GO"), RATE, 44100), 44100)).read_bytes()
    with path.open("rb") as file:
        forms = [content, bytearray(content), io.BytesIO(content), file]
        assert list(map(recognizer.transcribe, forms)) == [recognizer.transcribe(path)] * len(forms)
        assert not file.closed
    assert [each.text for each in recognizer.transcribe([content, io.BytesIO(content)])] == ["YES GO"] * 2


def test_no_audio_has_no_words(recognizer):
    assert recognizer.transcribe([np.zeros(0), np.zeros(3)]) == [Transcript("", [])] * 2
    assert recognizer.transcribe([]) == []


@pytest.mark.parametrize(
    ("audio", "said"),
    [
        ("absent.wav", "absent.wav .*not a file"),
        (speak() * 32768, "Audio 1 .*Divide them by 32768"),
        (np.full(RATE, np.nan), "Audio 1 .*must be finite"),
        (np.zeros((100, 100)), r"shape \(100, 100\)"),
        (np.zeros(RATE, np.uint8), "uint8"),
        (b"RIFF", "Audio 1 has its audio in bytes, which libsndfile cannot read"),
        (io.StringIO("RIFF"), "mode 'rb'"),
        (7, "type int"),
    ],
)
def test_bad_audio_is_named(recognizer, audio, said):
    with pytest.raises(RecipeError, match=said):
        recognizer.transcribe([speak(), audio])


@pytest.mark.parametrize("method", METHODS)
def test_long_audio_has_each_word_once_and_in_its_place(method):
    words, samples, edges = spoken(100)
    transcript = Recognizer(EXP, decoding_method=method).transcribe(samples)
    assert transcript.text.split() == [word.word for word in transcript.words] == words
    starts, ends = np.array([(word.start, word.end) for word in transcript.words]).T
    assert np.array_equal(np.searchsorted(edges, (starts + ends) / 2) - 1, range(100))
    assert (starts < ends).all()
    assert (ends[:-1] <= starts[1:]).all()
    assert (ends - starts).mean() > 0.5 * np.diff(edges).mean()


def test_confidence_falls_where_noise_hides_the_words(recognizer):
    _, samples, _ = spoken(30)
    clear, noisy = recognizer.transcribe([samples, samples + np.random.default_rng(0).normal(0, 0.03, len(samples))])
    assert all(0 <= word.confidence <= 1 for word in clear.words + noisy.words)
    assert np.mean([w.confidence for w in clear.words]) > 0.02 + np.mean([w.confidence for w in noisy.words])


def test_memory_does_not_hold_the_features_of_a_long_file(model, tmp_path):
    """numpy's memory is traced, and the features are numpy's."""

    def peak(seconds):
        path, loudness = wav(tmp_path / f"{seconds}.wav", np.tile(speak(), 800)[: seconds * RATE]), []
        tracemalloc.start()
        try:
            with open_waveform(path, RATE) as waveform:
                assert max(map(len, read_chunks(model, waveform, loudness))) == 800
            assert sum(map(len, loudness)) == 100 * seconds
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(600) - peak(100) < 100 * 500 * 80 * 4 / 4


@pytest.mark.parametrize("length", [1, 399, 479, 480, 481, 30 * RATE + 80, 50 * RATE])
def test_chunks_have_lhotses_features_of_the_whole(model, length):
    samples = spoken(90)[1][4000:][:length] + np.float32(0.01)
    samples[8000:12000] = 0
    whole = fbank(samples)
    with open_waveform(samples, RATE) as waveform:
        chunks = list(read_chunks(model, waveform, loudness := []))
    for start, chunk in zip(model.chunking.starts(len(whole)), chunks, strict=True):
        np.testing.assert_allclose(chunk, whole[start:][: model.chunking.frames], atol=0.01)
    np.testing.assert_allclose(np.concatenate(loudness), whole.mean(1), atol=1e-3)


@given(st.integers(9, 20000), st.integers(800, 3000))
def test_chunks_give_each_output_frame_once(frames, chunk_frames):
    joined = JoinedPath(chunking := Chunking(chunk_frames, 4))
    for start in chunking.starts(frames):
        count = usual_output_frames(min(frames - start, chunk_frames))
        joined.add(TokenPath([5] * count, list(range(count)), [0.0] * count))
    assert joined.path.frames == list(range(usual_output_frames(frames)))


@given(st.integers(0, 10**6), st.integers(7, 15), st.sampled_from([2, 4]))
def test_chunks_that_emit_at_different_frames_lose_and_double_nothing(seed, spacing, subsampling):
    random, joined = np.random.default_rng(seed), JoinedPath(chunking := Chunking(200 * subsampling, subsampling))
    frames = np.arange(5, 1495, spacing)
    tokens = random.integers(3, 6, len(frames))
    for start in chunking.starts(1500 * subsampling):
        own = frames + random.integers(-1, 2, len(frames)) - start // subsampling
        seen = (own >= 0) & (own < 199)
        joined.add(TokenPath(tokens[seen].tolist(), own[seen].tolist(), [0.0] * seen.sum()))
    assert joined.path.tokens == tokens.tolist()


@pytest.mark.parametrize("train", [train_characters, lambda words: train_tokenizer(words, 1)])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("GO LEFT", ["GO", "LEFT"]),
        ("我用 GPU 训练", ["我", "用", "GPU", "训", "练"]),
        ("用GPU。", ["用", "GPU", "。"]),
        ("น้ำดี", ["น้", "ำ", "ดี"]),
    ],
)
def test_words_in_any_script(train, text, words):
    tokenizer = train(Counter(text.split()))
    spellings = spell_words(tokenizer.surfaces(tokenizer.encode([text])[0]))
    assert [each.text.strip() for each in spellings] == words
    assert "".join(each.text for each in spellings).strip() == text


@pytest.mark.parametrize(
    "option",
    [
        {"decoding_method": "beam"},
        {"avg": 0},
        {"epoch": 1.5},
        {"beam_size": 0},
        {"lm_order": 10},
        {"context_score": float("nan")},
        {"bpe_model": "absent.model"},
        {"device": "abacus"},
    ],
    ids=str,
)
def test_options_are_checked_as_on_the_command_line(option):
    with pytest.raises(RecipeError, match=f"Invalid value for {next(iter(option))}"):
        Recognizer(EXP, **option)
