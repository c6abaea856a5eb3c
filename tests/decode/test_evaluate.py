import json
import shutil

import pytest
from builders import WORDS_MODEL, append, cuts, kaldi_dir, ledger, score, speak, speech_dir, wav
from commands import prepare, run

from recipe_guard.common.files import read_json, write_json
from recipe_guard.data.text.alphabet import trained_normalization


@pytest.fixture
def exp(tmp_path):
    return shutil.copytree(WORDS_MODEL / "exp", tmp_path / "exp")


def evaluate(exp, *arguments, code=0):
    return run("evaluate", "--exp-dir", exp, "--nj", 1, "--test", *arguments, code=code)


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def one_utterance(folder, text, spoken="GO LEFT"):
    return kaldi_dir(folder, wav_scp=[f"a {wav(folder / 'a.wav', speak(spoken))}"], text=[f"a {text}"])


@pytest.mark.slow
def test_sets_in_any_form_are_scored_beside_what_is_there(tmp_path, exp):
    data = shutil.copytree(WORDS_MODEL / "data", tmp_path / "data", symlinks=True)
    before = contents(data, exp / "decode/test")
    calls = speech_dir(tmp_path / "calls/test", 4)
    row = {"audio_filepath": str(wav(tmp_path / "memo.wav", speak("YES STOP"))), "text": "YES STOP GO"}
    (tmp_path / "memos.jsonl").write_text(json.dumps(row))
    done = evaluate(exp, calls, tmp_path / "memos.jsonl", calls, "--data-dir", data)
    assert done.out.count("scored 4 of 4") == 2
    assert (score(exp, split="calls-test")["wer"], score(exp, "ctc-greedy-search", "memos")["deletions"]) == (0, 1)
    assert list(ledger(exp / "evaluate/calls-test", "calls-test")) == [f"test-00{n}" for n in range(4)]
    assert contents(data, exp / "decode/test") == before

    done = evaluate(exp, calls, "--decoding-method", "modified_beam_search", "--beam-size", 2)
    assert "fbank: inputs and options are unchanged" in done.err
    assert done.out.startswith("calls-test, modified_beam_search: %WER 0.00")
    assert "calls-test, from greedy_search to modified_beam_search" in run("report", "--exp-dir", exp).out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "flags", "has_beam"),
    [(50, (), False), (5100, (), True), (5100, ("--decoding-method", "greedy_search"), False)],
)
def test_by_default_a_large_set_gets_the_beam_search_too(tmp_path, exp, words, flags, has_beam):
    evaluate(exp, one_utterance(tmp_path / "calls", "GO " * words), *flags)
    assert (exp / "decode/calls/greedy_search/score.json").exists()
    assert (exp / "decode/calls/modified_beam_search/score.json").exists() == has_beam


@pytest.mark.slow
def test_stress_shows_what_a_model_of_clean_speech_cannot_hear(tmp_path, exp):
    calls = speech_dir(tmp_path / "calls", 6)
    done = evaluate(exp, calls, "--stress", "true")
    for method in ("greedy_search", "ctc-greedy-search"):
        result = score(exp, method, "calls")
        rows = {row["name"]: row for row in result["stress"]["conditions"]}
        assert (list(rows), result["wer"]) == (["quiet", "noise", "room", "band"], 0)
        assert rows["quiet"]["percent"] > 50 > rows["noise"]["percent"]
        assert not any(row["missing"] for row in rows.values())
        assert result["stress"]["noise_alone"]["clips"] == 6
        assert f"30 dB quieter            %WER {rows['quiet']['percent']:.2f}" in done.out
    evaluate(exp, calls, "--decoding-method", "greedy_search")
    assert "stress" not in score(exp, split="calls")


def test_training_audio_stands_beside_the_score(prepared, exp, tmp_path):
    data = shutil.copytree(prepared, tmp_path / "data", symlinks=True)  # it is found beside the experiment
    shutil.copy(exp / "bpe.model", data / "lang_bpe")
    calls = one_utterance(tmp_path / "calls", "GO LEFT")
    for split in ("train", "dev"):
        cut = cuts(data, split)[f"{split}-003"]
        copy = shutil.copy(cut.recording.sources[0].source, tmp_path / f"{split}-copy.wav")
        append(calls, wav_scp=f"{split}-copy cat {copy} |", text=f"{split}-copy {cut.supervisions[0].text}")
    done = evaluate(exp, calls, "--decoding-method", "greedy_search")
    trained_on, in_dev = score(exp, split="calls")["leaks"]
    assert (trained_on, "dev set" in in_dev) == ("the audio of 1 utterance was trained on", True)
    assert trained_on in done.out


@pytest.mark.slow
def test_a_bases_audio_is_a_leak_and_lost_data_is_said_to_be_unchecked(prepared, exp, tmp_path):
    base = shutil.copytree(exp, tmp_path / "first/exp")
    shutil.copy(exp / "bpe.model", shutil.copytree(prepared, tmp_path / "first/data", symlinks=True) / "lang_bpe")
    write_json(exp / "made_from.json", {"base": {"from": str(base)}})
    evaluate(exp, prepared.parent / "train", "--decoding-method", "ctc-greedy-search", "--avg", 1)
    (result,) = map(read_json, exp.glob("decode/*train/*/score.json"))
    assert "for its base, the audio of 90 utterances was trained on" in result["leaks"]
    assert result["leaks_checked"] is False


@pytest.mark.slow
def test_dev_takes_its_own_rows_of_a_table(exp, tmp_path):
    texts = {"dev": "GO LEFT", "test": "YES STOP"}
    rows = [f"{wav(tmp_path / f'{split}.wav', speak(text)).name},{text},{split}\n" for split, text in texts.items()]
    (table := tmp_path / "all.csv").write_text("path,text,split\n" + "".join(rows))
    (lm := tmp_path / "lm.txt").write_text("GO RIGHT\nSTOP LEFT YES\n")
    evaluate(exp, table, "--dev", table, "--lm", lm, "--decoding-method", "ctc-decoding")
    assert "GO LEFT" in next(exp.glob("evaluate/*dev/references/*.jsonl")).read_text()
    assert score(exp, "ctc-decoding-lm", "all")["leaks"] == []


@pytest.mark.slow
def test_a_set_never_takes_the_name_of_other_results(tmp_path, exp):
    (exp / "decode/test").rename(exp / "decode/calls")
    sources = [one_utterance(tmp_path / place / "may/calls", "GO LEFT") for place in "ab"]
    done = evaluate(exp, *sources, "--decoding-method", "greedy_search")
    assert [line.partition(",")[0] for line in done.out.splitlines()] == ["may-calls", "may-calls2"]
    assert evaluate(exp, sources[1]).out.startswith("may-calls2,")
    assert score(exp, split="calls")["expected"] == 3


@pytest.mark.slow
def test_what_cannot_be_read_is_in_the_ledger_and_counts_as_deleted(tmp_path, exp):
    calls = one_utterance(tmp_path / "calls", "GO LEFT")
    append(calls, wav_scp=f"gone {calls}/gone.wav", text="gone YES YES")
    assert "only 1 of 2 were decoded" in evaluate(exp, calls, code=1).err
    assert ledger(exp / "evaluate/calls", "calls")["gone"]["status"] == "rejected"
    assert (score(exp, split="calls")["wer"], score(exp, split="calls")["missing"]) == (50, ["gone"])

    wav(calls / "gone.wav", speak("YES YES"))
    append(calls, wav_scp=f"new {calls}/a.wav", text="new GO LEFT")
    assert "%WER 0.00 [ 0 / 6," in evaluate(exp, calls, "--decoding-method", "greedy_search").out
    stale = [line for line in run("report", "--exp-dir", exp).out.splitlines() if "OUT OF DATE" in line]
    assert [line.strip().partition(":")[0] for line in stale if "calls" in line] == ["calls, ctc-greedy-search"]


@pytest.mark.slow
def test_the_text_is_normalised_as_the_models_was(tmp_path, exp):
    calls, flags = one_utterance(tmp_path / "calls", "Go, left!"), ("--decoding-method", "greedy_search")
    assert "%WER 0.00" in evaluate(exp, calls, *flags).out  # by its tokenizer, since the first release kept no record
    write_json(exp / "text.json", {"normalize_text": None})
    assert "%WER 0.00" in evaluate(exp, calls, *flags).out  # its training text came normalised
    done = evaluate(exp, calls, *flags, "--normalize-text", "false")
    assert "%WER 100.00" in done.out
    assert "the model has no token for 88% of the characters" in done.err
    assert "%WER 0.00" in evaluate(exp, calls, *flags, "--normalize-text", "upper").out


@pytest.mark.slow
def test_training_records_the_normalisation(tmp_path):
    prepare(tmp_path / "data", "--train", speech_dir(tmp_path / "train", 6), "--normalize-text", "lower", "--nj", 1)
    run("train", "--data-dir", tmp_path / "data", "--exp-dir", tmp_path / "exp", "--num-epochs", 1)
    assert read_json(tmp_path / "exp/text.json") == {"normalize_text": "lower"}
    assert trained_normalization(tmp_path / "exp", ["A"]) == "lower"


@pytest.mark.parametrize(
    ("pieces", "case"),
    [
        ("<blk> <unk> ▁IT ' S", "upper"),
        ("<0x4A> ▁it 3 . 5", "lower"),
        ("▁ı i ş", "lower"),
        ("北 京 <unk>", "upper"),
        ("▁It s", None),
        ("▁U . S", None),
        ("北 京 。", None),
    ],
)
def test_without_a_record_the_tokenizer_shows_the_normalisation(tmp_path, pieces, case):
    assert trained_normalization(tmp_path, pieces.split()) == case


def test_a_wrong_folder_is_refused_before_anything_is_written(tmp_path):
    assert "has no epoch-N.pt" in evaluate(tmp_path / "none", one_utterance(tmp_path / "calls", "GO"), code=1).err
    assert not (tmp_path / "none").exists()
