"""An export in place of its experiment, and its model card."""

import re
import shutil
from contextlib import chdir

import pytest
import torch
import yaml
from builders import WORDS_MODEL, score, speak, speech_dir, wav
from commands import ROOT, run
from in_process import prepare
from test_export import export_copies, heard, shift_tokens

from recipe_guard import Recognizer
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import read_json, write_json
from recipe_guard.data.layout import DataDir
from recipe_guard.data.references import read_references
from recipe_guard.deploy.leaks import find_training_data
from recipe_guard.deploy.loading import load_model
from recipe_guard.experiment import checkpoints
from recipe_guard.experiment.finetuning import Finetuning

EXP, OLDER_EXPORT = WORDS_MODEL / "exp", ROOT / "tests/formats/v1_export"  # release 0.1.0 made it of EXP
LONG_TEXT = "GO LEFT YES STOP RIGHT " * 8  # several chunks


@pytest.fixture
def moved(exported, tmp_path):
    return shutil.copytree(exported / "export", tmp_path / "elsewhere/model")


@pytest.fixture
def older(tmp_path):
    return shutil.copytree(OLDER_EXPORT, tmp_path / "older")


def assert_hears_alike(export, exp, **options):
    clips = [speak(LONG_TEXT), speak("YES"), speak("GO")[:300]]
    ours, theirs = (Recognizer(folder, **options).transcribe(clips) for folder in (export, exp))
    assert ours[1].text == "YES"
    for one, other in zip(ours, theirs, strict=True):
        assert [(w.word, w.start, w.end) for w in one.words] == [(w.word, w.start, w.end) for w in other.words]
        assert [w.confidence for w in one.words] == pytest.approx([w.confidence for w in other.words], abs=1e-3)


@pytest.mark.also_with_k2
@pytest.mark.parametrize("method", ["greedy_search", "modified_beam_search", "ctc-greedy-search", "ctc-decoding"])
def test_an_export_of_the_last_release_hears_as_its_experiment(method):
    assert_hears_alike(OLDER_EXPORT, EXP, decoding_method=method)


def test_its_tokenizer_is_rebuilt_and_it_cannot_be_fine_tuned():
    texts = [LONG_TEXT.strip(), "TOP GEL FIGHT"]
    assert load_model(OLDER_EXPORT).tokenizer.encode(texts) == load_model(EXP).tokenizer.encode(texts)
    with pytest.raises(RecipeError, match="Export its experiment again"):
        Finetuning(OLDER_EXPORT).average()


@pytest.mark.parametrize(("gone", "heads"), [("ctc.onnx", ("transducer",)), ("encoder.onnx", ("ctc",))])
def test_one_head_is_enough(older, gone, heads):
    (older / gone).unlink()
    assert load_model(older).heads == heads
    assert Recognizer(older).transcribe(speak("GO LEFT")).text == "GO LEFT"


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda folder: (folder / "joiner.onnx").unlink(), {}, "lacks joiner.onnx"),
        (lambda folder: [path.unlink() for path in folder.glob("*.onnx")], {}, "lacks encoder.onnx"),
        (
            lambda folder: (folder / "ctc.onnx").write_text("a pointer"),
            {},
            "ctc.onnx is not the file that was exported",
        ),
        (lambda folder: write_json(folder / "export.json", {}), {}, "export.json is not as"),
        (None, {"avg": 2}, "Leave out --epoch and --avg"),
        (None, {"lm": "train"}, "is an export, which holds none"),
        (None, {"bpe_model": ROOT / "tests/formats/v1/exp/bpe.model"}, "another tokenizer"),
    ],
)
def test_what_an_export_cannot_do_is_said(older, damage, options, message):
    if damage:
        damage(older)
    with pytest.raises(RecipeError, match=message):
        Recognizer(older, **options)


@pytest.mark.slow
def test_a_language_model_keeps_its_tuned_weights_and_no_file_tells_of_the_data(exported, exp, prepared, tmp_path):
    (text := tmp_path / "lm.txt").write_text("GO RIGHT\nSTOP LEFT YES\n")
    flags = "--lm", text, "--decoding-method", "ctc-decoding", "--word-bonus", 2.5, "--bpe-model", exp / "bpe.model"
    run("decode", "--exp-dir", exp, "--data-dir", prepared, *flags)
    export_copies(exported, exp, "--data-dir", prepared, "--tolerance", 1000, damage=shift_tokens)
    assert read_json(exp / "export_check.json")["comparisons"][0]["differing"]
    references = read_references(DataDir(prepared).references("test")).values()
    private = [str(tmp_path.parent), str(ROOT), *(each.id for each in references)]
    private += [each.text for each in references if " " in each.text]
    for path in (moved := (exp / "export").rename(tmp_path / "moved")).iterdir():
        assert not [each for each in private if each.encode() in path.read_bytes()], path

    assert_hears_alike(moved, exp, lm=text, hotwords=["GO LEFT"], decoding_method="ctc-decoding")
    wav(clip := tmp_path / "clip.wav")
    said = run("transcribe", "--exp-dir", moved, *flags[:4], clip).err
    assert re.search(r"--word-bonus 2\.5\b.*, after the tuning", said)


@pytest.mark.slow
def test_evaluate_scores_it_and_says_what_it_cannot_check(exported, moved, prepared):
    done = run("evaluate", "--exp-dir", moved, "--test", prepared.parent / "test", "--world-size", 2)
    assert done.out.count("not fully checked for leaks") == 2
    results = list(moved.with_name("model-results").glob("decode/*/*"))
    assert len(results) == 2
    for result in results:
        assert (result / "hyp.txt").read_text() == (exported / "decode/test" / result.name / "hyp.txt").read_text()
    assert "is an export already" in run("export", "--exp-dir", moved, code=2).err


@pytest.mark.slow
@pytest.mark.parametrize("is_downloaded", [False, True])
def test_evaluate_reads_its_text_json_and_writes_nothing_into_it(older, tmp_path, is_downloaded):
    (cache := tmp_path / "models--acme--ears/snapshots").mkdir(parents=True)
    export = older.rename(cache / "0") if is_downloaded else older
    write_json(export / "text.json", {"normalize_text": "lower"})  # which its tokenizer does not suggest
    before, calls = sorted(export.rglob("*")), speech_dir(tmp_path / "calls", 1)
    (text := tmp_path / "lm.txt").write_text("GO RIGHT\n")
    done = run("evaluate", "--exp-dir", export, "--test", calls, "--nj", 1, cwd=tmp_path)
    write_json(export / "text.json", {"normalize_text": "upper"})
    with chdir(tmp_path):
        Recognizer(export, lm=text)
    assert "was trained with --normalize-text lower" in done.err
    run("report", "--exp-dir", export, cwd=tmp_path)
    assert sorted(export.rglob("*")) == before
    results = tmp_path / ("exp-acme--ears" if is_downloaded else "older-results")
    assert {"decode", "evaluate", "lm", "report.html"} <= {path.name for path in results.iterdir()}


@pytest.mark.slow
@pytest.mark.also_with_k2
def test_it_segments_and_is_fine_tuned_from(moved, tmp_path):
    wav(tmp_path / "talks/a.wav", speak(LONG_TEXT)).with_suffix(".txt").write_text(LONG_TEXT.lower())
    assert "Kept 40 of 40 words" in run("segment", "--exp-dir", moved, tmp_path / "talks", tmp_path / "cut").out

    base, data = ("--finetune-from", moved), tmp_path / "data"
    prepare(data, "--train", speech_dir(tmp_path / "train", 8), stages=["fbank", ("bpe", *base), "limits"])
    run("train", "--data-dir", data, "--exp-dir", tmp_path / "tuned", *base, "--num-epochs", 1, "--base-lr", 1e-12)
    tuned = checkpoints.load(tmp_path / "tuned/epoch-1.pt")["model"]
    torch.testing.assert_close(tuned, load_model(EXP).module.state_dict())


@pytest.mark.slow
def test_the_card_has_the_scores_and_lines_that_run(exported, moved):
    _, front_matter, card = (moved / "README.md").read_text().split("---\n", 2)
    metadata, results = yaml.safe_load(front_matter), [score(exported), score(exported, "ctc-greedy-search")]
    assert metadata["pipeline_tag"] == "automatic-speech-recognition"
    for result in results:
        assert "| {:.2f}% WER | {:.2f} to {:.2f} | 12 of 12 |".format(result["wer"], *result["wer_ci95"]) in card
    assert "may have heard some of the test audio" in card  # its training data is not at hand

    ours, sherpa_onnx = re.findall("```python\n(.*?)```", card, re.DOTALL)
    wav(moved / "speech.wav", speak("YES STOP"))
    with chdir(moved):
        exec(ours, names := {})
        assert [names["transcript"].text, *heard(sherpa_onnx, speak("YES STOP"))] == ["YES STOP"] * 2


@pytest.mark.slow
def test_the_card_names_a_published_base_and_a_leak(exported, exp, data, tmp_path):
    shutil.copy(exp / "bpe.model", data / "lang_bpe")
    shutil.copy(data / "fbank/cuts_test.jsonl.gz", data / "fbank/cuts_dev.jsonl.gz")
    (exp / "epoch-13.pt").touch()
    write_json(exp / "made_from.json", {"base": {"from": "../private", "hub_id": "some/model"}})
    export_copies(exported, exp, "--avg", 1)
    _, front_matter, card = (exp / "export/README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front_matter).keys() == {"pipeline_tag", "tags", "base_model"}
    assert "| Trained on | 90 utterances (" in card
    assert "| Trained from | `some/model` |" in card
    assert "too good, since the audio of 12 utterances was in the dev set" in card
    assert "private" not in card

    moved = (exp / "export").rename(tmp_path / "moved")  # beside the data, which it knows by its fingerprint
    assert find_training_data(moved, b"") == DataDir(data)
    shutil.copy(data / "fbank/cuts_test.jsonl.gz", data / "fbank/cuts_train.jsonl.gz")  # as if to fine-tune it
    assert find_training_data(moved, (moved / "bpe.model").read_bytes()) is None
