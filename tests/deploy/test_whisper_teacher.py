"""Whisper as a teacher: a tiny one with random weights, whose tokens are bytes."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from builders import RATE, speak, wav
from commands import run

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import read_json, read_jsonl
from recipe_guard.deploy.labelling.whisper import WhisperTeacher, _Hypothesis, _Window

SPECIAL = ["endoftext", "startoftranscript", "en", "de", "transcribe", "notimestamps"]
UTTERANCES = [speak(text).astype(np.float32) for text in ("GO LEFT", "STOP", "YES YES RIGHT")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("whisper")
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *(f"<|{name}|>" for name in SPECIAL)]
    transformers.WhisperTokenizer({token: n for n, token in enumerate(tokens)}, []).save_pretrained(folder)
    sizes = {"d_model": 16, "max_target_positions": 24, "vocab_size": len(tokens), "init_std": 0.5}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 16}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256) | {"decoder_start_token_id": 257}
    torch.manual_seed(0)
    transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes | ids)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def teacher(folder):
    return WhisperTeacher(folder, "en", spells_numbers=True)


def said(teacher, *words):
    """A hypothesis of (text, the second that it attends to, probability of each token)."""
    hypothesis = _Hypothesis("en", has_ended=True)
    for text, second, probability in words:
        for token in teacher._tokenizer.encode(text, add_special_tokens=False):
            hypothesis.tokens.append(token)
            hypothesis.log_probs.append(math.log(probability))
            hypothesis.attention.append(np.exp(-np.abs(np.arange(1500) - 50 * second)))
    return hypothesis


@torch.inference_mode()
def test_the_search_is_greedy_without_digits_whatever_shares_its_batch(teacher):
    model, generator = teacher._model, torch.Generator().manual_seed(0)
    model.set_attn_implementation("eager")
    encoded = 3 * torch.randn(6, 1, 16, generator=generator) + torch.randn(6, 50, 16, generator=generator)
    end = model.proj_out.weight[256].clone()
    commonest = np.bincount([token for each in teacher._search(encoded) for token in set(each.tokens)]).argmax()
    model.proj_out.weight[256] = 1.01 * model.proj_out.weight[commonest]  # so that rows end, at different steps
    found = teacher._search(encoded)
    assert len({len(each.tokens) for each in found}) > 1
    for frames, each in zip(encoded, found, strict=True):
        prompt = torch.tensor([[257, 258, 260, 261, *each.tokens]])
        logits = model(encoder_outputs=(frames[None],), decoder_input_ids=prompt).logits[0, 3:, :257]
        logits[:, teacher._numerals] = -math.inf
        assert logits.argmax(1).tolist()[: len(each.tokens) + each.has_ended] == each.tokens + [256] * each.has_ended
    model.proj_out.weight[256] = end
    assert teacher._tokenizer.decode(teacher._numerals) == "$%&0123456789"


def test_each_word_goes_to_the_utterance_that_it_attends_to(teacher):
    words = (" Go", 0.5, 0.9), (",", 2.5, 0.1), (" über", 1.5, 1), (".", 2.1, 0.1), (" Yes", 5, 1)
    first, second, third = teacher._share_out(said(teacher, *words), np.array([0, 2, 4, 6]))
    assert (first.text, second.text, third.text) == ("Go, über.", "", "Yes")
    assert [word.confidence for word in first.words] == pytest.approx([0.81, 1])
    assert third.words[0].start == pytest.approx(1, abs=0.02)


def test_an_utterance_that_was_passed_over_is_heard_alone(teacher, monkeypatch):
    edges = _Window(UTTERANCES).edges
    answers = [[said(teacher, (" Go", 0.3, 1), (" Yes", edges[2] + 1, 1))], [said(teacher, (" Stop", 0.3, 1))]]
    monkeypatch.setattr(teacher, "_search", lambda _: answers.pop(0))
    assert [label.text for label in teacher.label(UTTERANCES)] == ["Go", "Stop", "Yes"]


def test_a_loop_is_stopped_and_none_of_its_words_counts(teacher):
    looping = said(teacher, *[(" go on", 1, 1)] * 8)
    looping.has_ended = False
    assert not looping.is_going
    assert not teacher._share_out(looping, np.array([0, 2]))[0].words


def test_a_wrong_language_and_a_damaged_folder_are_named(folder, tmp_path):
    with pytest.raises(RecipeError, match=r"no --language english\. It has de, en"):
        WhisperTeacher(folder, "english", True)
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(RecipeError, match="has no tokenizer"):
        WhisperTeacher(copy, None, True)
    (copy / "config.json").write_text(json.dumps(read_json(copy / "config.json") | {"decoder_layers": 2}))
    with pytest.raises(RecipeError, match="leave unset"):
        WhisperTeacher(copy, None, True)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_command_keeps_none_of_its_babble(folder, tmp_path, device):
    wav(tmp_path / "audio/talk.wav", np.concatenate([np.zeros(2 * RATE), *UTTERANCES]))
    done = run("label", "--teacher", folder, tmp_path / "audio", out := tmp_path / "out", code=1)
    assert "in upper case, without punctuation, and with numbers in words" in done.err
    assert "Nowhere is the teacher sure" in done.err
    silence, speech = read_jsonl(out / "left_out.jsonl")
    assert (silence["code"], speech["start"]) == ("no_speech", silence["end"])
    assert speech["heard"]
