import random
from collections import Counter

import pytest
import sentencepiece as spm
from builders import WORDS, append, kaldi_dir, score, speech_dir, wav
from in_process import prepare, run

from recipe_guard.common.files import file_digest, write_jsonl
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.stages.stage import Stage
from recipe_guard.data.text.advice import advise
from recipe_guard.data.text.normalize import normalize
from recipe_guard.data.text.vocabulary import choose_and_train
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.scoring.coverage import Coverage

HAN_DIGITS = "零一二三四五六七八九"


def sentences(symbols, joiner=""):
    draw = random.Random(0)
    return [joiner.join(draw.choices(symbols, k=draw.randint(3, 7))) for _ in range(100)]


def trained_on(texts, tokens="auto"):
    tokenizer = choose_and_train(texts, Counter(" ".join(texts).split()), tokens, 500)
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(texts)] == texts
    return tokenizer


def longest_piece(tokenizer):
    return max(map(len, tokenizer.pieces[3:]))


def chinese_dir(folder, count):
    lines = [line.split() for line in (speech_dir(folder, count) / "text").read_text().splitlines()]
    han = dict(zip(WORDS, "去停左右是", strict=True))
    return kaldi_dir(folder, text=[f"{name} {''.join(map(han.get, words))}" for name, *words in lines])


@pytest.mark.parametrize(
    "symbols",
    [HAN_DIGITS, "こんにちはコーヒー", ["น้ำ", "ทำ", "งาน"], [*HAN_DIGITS, " ok,"], "0123456789", "영일이삼사오", WORDS],
    ids=["Chinese", "Japanese", "Thai", "mixed", "numerals", "Korean run together", "English run together"],
)
def test_text_without_spaces_gets_characters(symbols):
    assert longest_piece(trained_on([text.strip() for text in sentences(symbols)])) == 1


@pytest.mark.parametrize(
    "texts",
    [sentences(WORDS, " "), WORDS * 20, [a + b for a in WORDS for b in WORDS], [*sentences(WORDS, " "), "GO 北京"]],
    ids=["sentences", "commands", "a list of words", "a stray name"],
)
def test_english_gets_plain_bpe(texts):
    assert trained_on(texts).model == trained_on(texts, "bpe").model


def test_amid_english_han_characters_stay_apart():
    tokenizer = trained_on(sentences([*WORDS, "你好"], " "))
    assert [tokenizer.pieces[token] for token in tokenizer.encode(["GO 你好"])[0]] == ["▁GO", "▁", "你", "好"]


def test_character_tokens_are_a_sentencepiece_model_as_icefall_reads_it():
    processor = spm.SentencePieceProcessor(model_proto=trained_on(["GO ON", "你好 <unk>"], "char").model)
    assert [processor.piece_to_id(piece) for piece in ("<blk>", "<sos/eos>", "<unk>")] == [0, 1, 2]
    assert processor.encode("你好 GO", out_type=str) == ["你", "好", "▁", "G", "O"]


@pytest.mark.slow
def test_a_folder_keeps_its_tokenizer_until_tokens_asks_for_another(tmp_path):
    data = DataDir(tmp_path / "data")
    prepare(data.root, "--train", chinese_dir(tmp_path / "train", 30), stages=["fbank"])
    assert "Pass --tokens char" in run("bpe", "--data-dir", data.root, "--tokens", "bpe").err
    phrases = data.bpe_model.read_bytes()
    # The stamp of a folder that was prepared before there was a choice.
    stage = Stage(data, "bpe", [file_digest(data.cuts(split)) for split in data.splits()], 500)
    stage.finish([], lasting=[data.bpe_model])
    run("bpe", "--data-dir", data.root)
    assert data.bpe_model.read_bytes() == phrases
    run("bpe", "--data-dir", data.root, "--tokens", "char")
    assert longest_piece(Tokenizer.load(data.bpe_model)) == 1
    both = run("bpe", "--data-dir", data.root, "--tokens", "char", "--bpe-model", data.bpe_model, code=2)
    assert "Leave out one of them" in both.err


@pytest.mark.slow
def test_thousands_of_characters_train_and_decode(tmp_path):
    data, exp, train = tmp_path / "data", tmp_path / "exp", chinese_dir(tmp_path / "train", 8)
    rare = "".join(chr(0x4E00 + number) for number in range(3000))
    append(train, wav_scp=f"rare {wav(tmp_path / 'rare.wav')}", text=f"rare {rare}")
    others = ("--dev", chinese_dir(tmp_path / "dev", 2), "--test", chinese_dir(tmp_path / "test", 2))
    prepare(data, "--train", train, *others)
    assert len(Tokenizer.load(data / "lang_bpe/bpe.model")) > 3000
    places = ("--data-dir", data, "--exp-dir", exp)
    run("train", *places, "--num-epochs", 1, "--max-duration", 4, "--max-rejected", 1)
    assert "ctc-decoding: %CER" in run("decode", *places, "--decoding-method", "ctc-decoding").out
    assert score(exp, "ctc-decoding")["decoded"] == 2


@pytest.fixture
def advice(tmp_path, caplog):
    def warnings_by_kind(texts, case=None):
        labels = (
            {"text": normalize(text, case), "custom": {"source": f"text:{n + 1}"}} for n, text in enumerate(texts)
        )
        cuts = ({"id": f"u{n}", "duration": 1, "supervisions": [own]} for n, own in enumerate(labels))
        write_jsonl(tmp_path / "cuts.jsonl", cuts)
        caplog.clear()
        advise({"train": CutTable.read(tmp_path / "cuts.jsonl")})
        return {message.partition(":")[0]: message for message in caplog.messages}

    return warnings_by_kind


def test_each_warning_has_an_example_and_a_flag_that_helps(advice):
    texts = ["go left", "Go, then stop.", "take 3.5 steps"]
    found = advice(texts)
    assert "1 of 3 transcripts of train" in found["Mixed case"]
    assert all(part in found["Punctuation"] for part in ("u1", "text:2", "Go, then", "--normalize-text"))
    assert "--exclude" in found["Digits"]
    assert list(advice(texts, "lower")) == ["Digits"]


def test_usual_transcripts_get_no_warning(advice):
    assert advice(["DON’T GO", "TWENTY-ONE <SPOKEN_NOISE> [LAUGH] BOYS'"]) == {}
    assert advice(["go <UNK> left", "[NOISE] col·legi", "零一二"]) == {}


def test_a_test_set_without_transcripts_is_warned_of(tmp_path):
    source = kaldi_dir(tmp_path / "set", wav_scp=[f"{n} {wav(tmp_path / 'a.wav')}" for n in "ab"], text=["a GO", "b"])
    said = prepare(tmp_path / "data", "--train", source, "--test", source, stages=())
    assert "test has 1 utterance with an empty transcript: b" in said


@pytest.mark.parametrize(("hypothesis", "is_warned_of"), [("GO LEFT", True), ("go right", False), ("", False)])
def test_a_score_across_cases_is_warned_of(caplog, hypothesis, is_warned_of):
    Coverage("test", {"a": "go left"}).score({"a": hypothesis}, None, {})
    assert ("references are in lower case, and the hypotheses in upper case" in caplog.text) == is_warned_of
