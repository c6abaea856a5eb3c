"""Every command serves a kind of model that it knows only through `TrainedModel`."""

import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from builders import WORDS_MODEL, score, wav
from commands import run
from speech import spoken

from recipe_guard import Recognizer
from recipe_guard.data.audio.fbank import fbank
from recipe_guard.decode.front_end import WaveformFrontEnd
from recipe_guard.decode.trained_conformer import TrainedConformer
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy import loading
from recipe_guard.suspects.listing import read_ranking


@dataclass
class WaveformModel(TrainedModel):
    """As wav2vec2, it takes samples, gives 50 frames a second, and has only a CTC head."""

    front_end, subsampling = WaveformFrontEnd(), 2

    @classmethod
    def is_in(cls, folder):
        return True

    @classmethod
    def load(cls, folder, options):
        inner = TrainedConformer.load(WORDS_MODEL / "exp", loading.ModelOptions())
        return cls(inner.module, inner.tokenizer, ("ctc",), inner.checkpoints, inner.longest_seconds)

    def forward_encoder(self, features, lengths):
        mels = torch.tensor(np.stack([fbank(each.flatten().numpy()) for each in features]))
        encoded, lengths = self.module.encoder(mels, lengths)
        return encoded.repeat_interleave(2, 1), 2 * lengths

    def ctc_log_probs(self, encoded):
        return self.module.ctc_log_probs(encoded)


def add_the_kind():
    loading.KINDS = (WaveformModel, *loading.KINDS)


def test_words_keep_their_times_at_another_frame_rate(monkeypatch):
    monkeypatch.setattr(loading, "KINDS", (WaveformModel,))
    words, samples, edges = spoken(40)
    transcript = Recognizer(WORDS_MODEL / "exp").transcribe(samples)
    assert transcript.text.split() == words
    assert np.array_equal(np.searchsorted(edges, [(w.start + w.end) / 2 for w in transcript.words]) - 1, range(40))


@pytest.mark.slow
def test_decode_suspects_and_segment_need_no_change(prepared, tmp_path):
    exp = shutil.copytree(WORDS_MODEL / "exp", tmp_path / "exp", ignore=shutil.ignore_patterns("decode"))
    run("decode", "--data-dir", prepared, "--exp-dir", exp, "--decoding-method", "all", setup=add_the_kind)
    assert {path.name: score(exp, path.name)["wer"] < 5 for path in (exp / "decode/test").iterdir()} == {
        "ctc-greedy-search": True,
        "ctc-decoding": True,
    }
    run("suspects", "--data-dir", prepared, "--exp-dir", exp, setup=add_the_kind)
    assert (read_ranking(exp).ranked, read_ranking(exp).median < 0.5) == (90, True)

    words, samples, _ = spoken(40)
    wav(tmp_path / "talks/a.wav", samples).with_suffix(".txt").write_text(" ".join(words))
    done = run("segment", "--exp-dir", exp, tmp_path / "talks", tmp_path / "cut", setup=add_the_kind)
    assert "Kept 40 of 40 words" in done.out
    assert "cannot be exported" in run("export", "--exp-dir", exp, setup=add_the_kind, code=2).err
