import io
import itertools
from collections import Counter

import numpy as np
import pytest
import sentencepiece as spm
import torch
from builders import RATE, append, cuts, kaldi_dir, ledger, speak, speech_dir, verdicts, wav
from hypothesis import given
from hypothesis import strategies as st
from in_process import prepare, run

from recipe_guard.common.feasibility import length_fault
from recipe_guard.common.files import read_json
from recipe_guard.common.limits import Limits
from recipe_guard.data.text.vocabulary import train_tokenizer
from recipe_guard.models.tokenizer import Tokenizer

SCRIPTS = [
    "น้ำ ทำ",
    "می\u200cخواهم ﷲ",
    "ＡＢＣ ﬁ ①",
    "e\u0301 é",
    "<unk> <blk> <sos/eos> <UNK>",
    "好" * 3000 + "你",
    "a\x7fb 😀",
]


@pytest.mark.parametrize("vocab_size", [5, 500])
def test_every_script_round_trips(vocab_size):
    words = Counter(" ".join(SCRIPTS).split()) + Counter({"COMMON": 10**9})
    tokenizer = train_tokenizer(words, vocab_size)
    assert tokenizer.pieces[:3] == ["<blk>", "<sos/eos>", "<unk>"]
    for text, tokens in zip(SCRIPTS, tokenizer.encode(SCRIPTS), strict=True):
        assert min(tokens) > 2
        assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize(
    "options", [{}, {"model_type": "bpe"}, {"split_by_whitespace": False}, {"add_dummy_prefix": False}]
)
def test_any_supplied_model_encodes_as_sentencepiece_does(options):
    texts, model = ["GO LEFT GO LEFT", "STOP a LEFT", "GO LEFT STOP"], io.BytesIO()
    icefall = {"user_defined_symbols": ["<blk>", "<sos/eos>"], "unk_id": 2, "bos_id": -1, "eos_id": -1}
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 9),
        model_writer=model,
        vocab_size=40,
        hard_vocab_limit=False,
        **icefall,
        **options,
    )
    texts += [*SCRIPTS, "", " GO  é é\tLEFT \u200b STOP "]
    assert Tokenizer(model.getvalue()).encode(texts) == spm.SentencePieceProcessor(model_proto=model.getvalue()).encode(
        texts
    )


def test_auto_gives_short_pieces_to_little_text_and_whole_words_to_a_closed_vocabulary():
    words = ["".join(letters) for letters in itertools.product("BDGK", "AEIO", "LMNRST", "AEIO", "PTKS")]
    assert 150 < len(train_tokenizer(Counter(words), None)) < 200
    closed = train_tokenizer(Counter(dict.fromkeys(words[::16], 20)), None)
    assert {len(tokens) for tokens in closed.encode(words[::16])} == {1}


def test_auto_keeps_a_tokenizer_of_the_size_that_earlier_releases_asked_for(data):
    run("bpe", "--data-dir", data, "--vocab-size", 500)
    assert "nothing to do" in run("bpe", "--data-dir", data).err
    run("bpe", "--data-dir", data, "--vocab-size", 20)
    assert "--vocab-size auto is" in run("bpe", "--data-dir", data).err


def test_auto_keeps_that_tokenizer_when_the_folder_has_moved(tmp_path):
    words = ["".join(letters) for letters in itertools.product("BDGK", "AEIO", "LMNRST", "AEIO", "PTKS")]
    train = speech_dir(tmp_path / "train", 4)
    ids = [line.split()[0] for line in (train / "text").read_text().splitlines()]
    (train / "text").write_text("".join(f"{name} {' '.join(words[n::4])}\n" for n, name in enumerate(ids)))

    def tokenizer_of(data, *flags):
        for stage in (("import", "--train", train), ("fbank",), ("bpe", *flags)):
            run(*stage, "--data-dir", data)
        return (data / "lang_bpe/bpe.model").read_bytes()

    earlier = tokenizer_of(tmp_path / "old", "--vocab-size", 500)
    assert tokenizer_of((tmp_path / "old").rename(tmp_path / "moved")) == earlier
    assert tokenizer_of(tmp_path / "new") != earlier


def test_the_vocabulary_shrinks_to_what_the_text_supports(data):
    log = run("bpe", "--data-dir", data, "--vocab-size", 4000).err
    size = len(Tokenizer.load(data / "lang_bpe/bpe.model"))
    assert f"Using the largest that it can, {size}." in log
    assert "cannot" not in run("bpe", "--data-dir", data, "--vocab-size", size - 1).err
    assert [path.name for path in data.glob("lang_bpe_*")] == [f"lang_bpe_{size - 1}"]
    assert (data / f"lang_bpe_{size - 1}/tokens.txt").read_text().startswith("<blk> 0\n<sos/eos> 1\n<unk> 2\n")
    words = (data / "lang_bpe/words.txt").read_text().split()[::2]
    assert words[0] == "<eps>"
    assert {"GO", "#0", "<UNK>"} < set(words)


def test_unknown_tokens_and_case_mismatches_are_reported(tmp_path, prepared):
    data, audio = tmp_path / "data", wav(tmp_path / "a.wav")
    train = kaldi_dir(tmp_path / "train", wav_scp=[f"a {audio}", f"b {audio}"], text=["a go left", "b go▁left"])
    sources = ("--train", train, "--test", speech_dir(tmp_path / "test", 2))
    log = prepare(data, *sources)
    assert "train is in lower case, but test is in upper case" in log
    assert "WARNING test: " in log
    assert verdicts(data) == {"b": "untokenizable"}
    log = run("bpe", "--data-dir", data, "--bpe-model", prepared / "lang_bpe/bpe.model").err
    assert "but --bpe-model is in upper case" in log
    assert "is not a sentencepiece model" in run("bpe", "--data-dir", data, "--bpe-model", audio, code=1).err
    assert "Case mismatch" not in prepare(data, *sources, "--normalize-text", "upper")


@given(st.lists(st.integers(1, 2), max_size=6), st.integers(1, 12))
def test_feasibility_for_ctc_is_exactly_a_finite_loss(tokens, frames):
    loss = torch.nn.functional.ctc_loss(torch.zeros(frames, 3), torch.tensor(tokens).long(), (frames,), (len(tokens),))
    assert (length_fault(99, frames, tokens, ["ctc"]) is None) == bool(loss.isfinite())
    assert (length_fault(99, frames, tokens, ["transducer"]) is None) == (frames >= len(tokens))


def test_outliers_do_not_move_the_limits_and_single_words_survive():
    random = np.random.default_rng(0)
    seconds = random.uniform(2, 16, 200).tolist()
    counts = [round(length * random.uniform(3, 6)) for length in seconds]
    limits = Limits.derive([*seconds, *[160] * 8], [*counts, *[3] * 8], {})

    def code(length, count):
        verdict = limits.judge("a", length, int(length * 25), range(count), ["ctc"])
        return verdict and verdict.code

    assert not any(map(code, seconds, counts))
    assert [code(0.3, 1), code(0.4, 7), code(3, 1)] == [None] * 3
    assert [code(160, 700), code(15, 1), code(4, 90)] == ["too_long", "too_few_tokens", "too_many_tokens"]


def test_limits_apply_to_train_and_dev_for_the_heads_in_use(tmp_path):
    data, sources = tmp_path / "data", []
    long = np.resize(speak(), 160 * RATE)
    odd = {"tiny": (speak()[:800], "GO"), "long": (long, "GO"), "repeats": (speak()[:2400], "GO GO")}
    for split in ("train", "dev", "test"):
        sources += [f"--{split}", folder := speech_dir(tmp_path / split, 20)]
        for name, (samples, text) in odd.items():
            append(folder, wav_scp=f"{name} {wav(tmp_path / f'{name}.wav', samples)}", text=f"{name} {text}")
    append(tmp_path / "test", wav_scp="silence tiny.wav", text="silence")
    prepare(data, *sources, stages=[("fbank", "--allow-overlap", "true"), "bpe", "limits"])
    expected = {"tiny": "too_short", "long": "too_long", "repeats": "infeasible"}
    assert verdicts(data) == verdicts(data, "dev") == expected
    assert verdicts(data, "test") == {}
    assert len(cuts(data)) == 23
    assert read_json(data / "limits.json")["max_cut_duration"]["hours"] == pytest.approx(320 / 3600, abs=1e-5)

    flags = ["--model", "transducer", "--max-cut-duration", 200, "--min-tokens-per-second", 0]
    run("limits", "--data-dir", data, *flags)
    assert verdicts(data) == {"tiny": "too_short"}


def test_requested_drops_are_outside_the_budget(data, tmp_path):
    (tmp_path / "exclude").write_text("train-000 because\ntest-000\n")
    log = run("limits", "--data-dir", data, "--min-duration", 0.8, "--exclude", tmp_path / "exclude").err
    dropped = {name for name, row in ledger(data).items() if row["seconds"] < 0.8} | {"train-000"}
    assert set(verdicts(data)) == dropped
    assert f"{len(dropped)} of them on request" in log
    assert len(dropped) > 10
    assert "do not have: test-000" in log
    assert verdicts(data, "test") == {}
