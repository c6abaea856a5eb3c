"""Tokenizers that are not ours, and each kind of tokenizer as sherpa-onnx reads it."""

import io
import os
import random
import runpy
from pathlib import Path

import pytest
import sentencepiece as spm

from recipe_guard.deploy.export.sherpa import modeling_unit, read_vocabulary, without_paths, write_vocabulary
from recipe_guard.deploy.transcript import spell_words
from recipe_guard.models import tokenizer as tokenizers
from recipe_guard.models.tokenizer import Tokenizer

CHINESE = ["今天天气很好", "我用 GPU 训练", "三个人", "天气不好"]
HAUSA = ["ƘASA ƊAN ƳAN", "ƘWAI DA ƊAYA"]
LATVIAN = ["ŠĶĪVIS UN ĶĒDE", "ĀBOLS ŽĀVĒ ČŪSKU", "ŅEM ĢĒRBT"]


def trained(texts, size=60, model_type="unigram"):
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 20),
        model_writer=(model := io.BytesIO()),
        model_type=model_type,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return Tokenizer(model.getvalue())


def byte_level(texts):
    return trained(list(map(tokenizers._as_letters, texts)))


@pytest.mark.parametrize("texts", [CHINESE, ["ПРИВЕТ МИР", "МИР И ТРУД"]], ids=["chinese", "russian"])
def test_byte_level_pieces_become_text(texts):
    tokenizer = byte_level(texts)
    assert [tokenizer.decode(tokens) for tokens in tokenizer.encode(texts)] == texts
    words = spell_words(tokenizer.surfaces(tokenizer.encode(texts)[1]))
    assert "".join(word.text for word in words).strip() == texts[1]
    assert modeling_unit(tokenizer) == "bbpe"


def test_half_a_character_is_dropped():
    tokenizer = byte_level(CHINESE)
    assert tokenizer.decode([*tokenizer.encode(["三"])[0], tokenizer.pieces.index("Ƌ")]) == "三"


@pytest.mark.parametrize("texts", [HAUSA, LATVIAN], ids=["hausa", "latvian"])
def test_the_same_letters_in_a_language_stay_letters(texts, tmp_path):
    tokenizer = trained(texts)
    assert [tokenizer.decode(tokens) for tokens in tokenizer.encode(texts)] == texts
    write_vocabulary(tokenizer, tmp_path)
    assert max((tmp_path / "tokens.txt").read_text().replace("\u2581", "").encode()) != 0xC6


@pytest.mark.skipif(not os.environ.get("ICEFALL_ROOT"), reason="needs ICEFALL_ROOT")
def test_the_letters_of_the_bytes_are_icefalls():
    theirs = runpy.run_path(str(Path(os.environ["ICEFALL_ROOT"], "icefall/byte_utils.py")))["BYTE_TO_BCHAR"]
    assert dict(enumerate(tokenizers._LETTER_OF_BYTE)) == theirs


@pytest.mark.parametrize(
    ("texts", "unit"), [(["GO LEFT"], "bpe"), (["今天天气", "三个人"], "cjkchar"), (CHINESE, "cjkchar+bpe")]
)
def test_the_unit_of_hotwords_suits_the_script(texts, unit):
    assert modeling_unit(trained(texts, model_type="char")) == unit


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_a_tokenizer_is_rebuilt_from_its_vocabulary(model_type, tmp_path):
    write_vocabulary(tokenizer := trained(LATVIAN, model_type=model_type), tmp_path)
    texts = [*LATVIAN, "ĶĒDES UN QUIZ"]
    assert read_vocabulary(tmp_path / "bpe.vocab").encode(texts) == tokenizer.encode(texts)


def test_an_exported_tokenizer_forgets_the_files_that_it_was_trained_on(tmp_path):
    (text := tmp_path / "private.txt").write_text("\n".join(LATVIAN))
    symbols = {"user_defined_symbols": ["<blk>", "<sos/eos>"], "unk_id": 2, "bos_id": -1, "eos_id": -1}
    spm.SentencePieceTrainer.train(input=text, model_prefix=text, model_type="char", minloglevel=2, **symbols)
    tokenizer = Tokenizer.load(tmp_path / "private.txt.model")
    assert b"private" in tokenizer.model
    assert b"private" not in (exported := without_paths(tokenizer))
    assert Tokenizer(exported).encode(LATVIAN) == tokenizer.encode(LATVIAN)


def test_sherpa_onnxs_search_spells_hotwords_as_a_bpe_model_does(tmp_path):
    draw = random.Random(0)
    syllables = [first + second for first in "BKLMNRST" for second in "AEIOU"]
    words = ["".join(draw.choices(syllables, range(40, 0, -1), k=draw.randint(1, 4))) for _ in range(600)]
    write_vocabulary(tokenizer := trained(words, 200, "bpe"), tmp_path)
    scores = {piece: float(score) for piece, score in map(str.split, (tmp_path / "bpe.vocab").read_text().splitlines())}

    def best(text):
        """The pieces with the greatest sum."""
        starts = (text[:length] for length in range(1, len(text) + 1) if text[:length] in scores)
        options = (
            (scores[start] + rest[0], [start, *rest[1]]) for start in starts for rest in [best(text[len(start) :])]
        )
        return max(options, default=(0.0, []))

    ours = [[tokenizer.pieces[token] for token in tokens] for tokens in tokenizer.encode(words)]
    assert sum(best(f"\u2581{word}")[1] == pieces for word, pieces in zip(words, ours, strict=True)) >= 0.97 * len(
        words
    )
