"""The export of our Conformer, through the real sherpa-onnx."""

import functools
import re
import shutil
import sys
from contextlib import closing

import numpy as np
import onnx
import pytest
import soxr
from builders import RATE, cuts, features_gone, score, speak, spoil
from commands import ROOT, prepare, run, script

from recipe_guard.common.files import read_json, read_jsonl, write_json, write_jsonl
from recipe_guard.common.history import History
from recipe_guard.deploy.export.exporting import _lm_tunings
from recipe_guard.deploy.export.record import Comparison, Difference
from recipe_guard.deploy.export.sherpa import SherpaProcess, Usage, Variant

GRAPHS = [f"{stem}{suffix}.onnx" for stem in ("encoder", "decoder", "joiner", "ctc") for suffix in ("", ".int8")]
MODEL_FILES = (*GRAPHS, "tokens.txt", "bpe.vocab")
OWN_FILES = ("export.json", "README.md", "weights.safetensors", "bpe.model")


def printed_lines(exported):
    return (exported.parent / "printed").read_text().partition("at any rate:")[2]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def heard(lines, *clips):
    with closing(SherpaProcess("test", lines)) as sherpa:
        return [sherpa.transcribe(np.float32(clip), "a clip")[0] for clip in clips]


def write_copies(source, damage):
    """In place of tracing again."""
    from recipe_guard.deploy.export.exporting import Exporter

    def write_files(_, folder):
        for name in MODEL_FILES:
            shutil.copy(source / name, folder)
        if damage:
            damage(folder)

    Exporter.write_files = write_files


def export_copies(exported, exp, *flags, damage=None, **options):
    setup = functools.partial(write_copies, exported / "export", damage)
    return run("export", "--exp-dir", exp, *flags, setup=setup, **options)


def shift_tokens(folder):
    pieces = [line.split()[0] for line in (folder / "tokens.txt").read_text().splitlines()]
    pieces[3:] = pieces[4:] + pieces[3:4]
    (folder / "tokens.txt").write_text("".join(f"{piece} {number}\n" for number, piece in enumerate(pieces)))


def reverse_a_weight(name, folder):
    model = onnx.load(folder / name)
    largest = max(model.graph.initializer, key=lambda weight: len(weight.raw_data))
    largest.raw_data = onnx.numpy_helper.to_array(largest)[::-1].tobytes()
    onnx.save(model, folder / name)


def drop_metadata(folder):
    model = onnx.load(folder / "decoder.onnx")
    del model.metadata_props[:]
    onnx.save(model, folder / "decoder.onnx")


@pytest.mark.slow
@pytest.mark.also_with_k2
def test_each_head_and_precision_agrees_with_the_checkpoint(exported):
    record = read_json(exported / "export/export.json")
    assert {path.name for path in (exported / "export").glob("[!.]*")} == {*MODEL_FILES, *OWN_FILES}
    assert (record["status"], record["checkpoints"], len(record["comparisons"])) == ("proven", ["epoch-13.pt"], 4)
    for each in record["comparisons"]:
        decoded = score(exported, "ctc-greedy-search" if each["head"] == "ctc" else "greedy_search")
        assert (each["utterances"], each["checkpoint_error_rate"]) == (12, decoded["wer"])
        assert each["audio_seconds"] == pytest.approx(decoded["audio_seconds"], abs=0.01)
        assert each["equal"] >= (12 if each["precision"] == "float32" else 11)
    assert record["files"]["joiner.int8.onnx"]["bytes"] < record["files"]["joiner.onnx"]["bytes"]


@pytest.mark.slow
def test_the_printed_lines_take_any_rate_and_length(exported, tmp_path):
    both_heads = printed_lines(exported)
    for lines in (both_heads, both_heads.partition("# Or")[0]):
        assert heard(lines, speak("YES STOP"), [], np.zeros(300)) == ["YES STOP", "", ""]
    at_44k = f"{both_heads}\nprinted = transcribe\ndef transcribe(samples, _): return printed(samples, 44100)"
    assert heard(at_44k, soxr.resample(speak("GO LEFT"), RATE, 44100)) == ["GO LEFT"]


@pytest.mark.slow
def test_a_batch_with_hotwords(exported, tmp_path):
    (hotwords := tmp_path / "hotwords").write_text("GO LEFT :100\n")  # as --hotwords reads it
    loading = Usage(None, False, 1).lines(Variant("transducer", "float32"), exported / "export")
    batch = """
def transcribe(samples, rate):
    streams = [recognizer.create_stream() for _ in range(3)]
    for stream, clip in zip(streams, (samples, samples[:100], [*samples, *samples[:800]])):
        stream.accept_waveform(rate, clip)
    recognizer.decode_streams(streams)
    return "|".join(stream.result.text.strip() for stream in streams)"""
    assert heard(loading + batch, speak("YES STOP")) == ["YES STOP||YES STOP"]
    search = re.search("# (decoding_method.*)", printed_lines(exported))[1].replace("hotwords.txt", str(hotwords))
    assert "GO" in heard(loading.replace("num_threads", f"{search}, num_threads"), speak("YES STOP"))[0]


@pytest.mark.slow
def test_korean_keeps_its_spaces(exp):
    tokens, hangul = exp / "export/tokens.txt", {code: 0xAC00 + code for code in range(ord("A"), ord("Z") + 1)}
    tokens.write_text(tokens.read_text().translate(hangul))
    lines = Usage(None, False, 1).lines(Variant("transducer", "float32"), exp / "export")
    assert heard(lines, speak("YES STOP")) == ["YES STOP".translate(hangul)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shift_tokens, r"test, transducer, float32: sherpa-onnx changes [\d.]+% of the checkpoint's words"),
        (functools.partial(reverse_a_weight, "ctc.onnx"), r"\ntest, ctc, float32: sherpa-onnx changes"),
        (functools.partial(reverse_a_weight, "encoder.int8.onnx"), r"int8: the WER is .* Leave out --int8"),
        (drop_metadata, r"transducer, float32: sherpa-onnx failed on loading .*vocab_size"),
    ],
    ids=["tokens", "weights", "int8", "metadata"],
)
@pytest.mark.slow
def test_a_damaged_export_is_caught_and_the_good_one_kept(exported, exp, prepared, damage, message):
    flags = "--data-dir", prepared, "--int8", str("int8" in message).lower()
    assert re.search(message, export_copies(exported, exp, *flags, damage=damage, code=1).err)
    assert contents(exp / "export") == contents(exported / "export")
    assert read_json(exp / "export-failed/export.json")["status"] == "failed"
    assert not any(path.is_dir() for path in (exp / "export").iterdir())


@pytest.mark.slow
def test_the_report_tells_of_a_failed_changed_or_older_export(exported, exp, prepared):
    def report(*flags):
        return run("report", "--data-dir", prepared, "--exp-dir", exp, *flags).out

    export_copies(exported, exp, "--data-dir", prepared, damage=shift_tokens, code=1)
    assert "The last export failed. test, transducer" in report()
    assert "The export failed.\n  test, transducer" in report("--failed-stage", "export")
    difference = read_json(exp / "export-failed/export.json")["comparisons"][0]["differing"][0]
    assert f"<bdi>{difference['sherpa_onnx']}</bdi>" in (exp / "report.html").read_text()
    shift_tokens(exp / "export")
    assert "tokens.txt has been changed" in report()
    History(exp).losses("train", 10_001, {"loss": 1.0}, 0.1)
    assert "The export is out of date. The model has been trained further" in report()


@pytest.mark.slow
def test_run_sh_exports_and_replaces_all_of_an_earlier_export(exp, prepared, tmp_path):
    earlier = shutil.copytree(exp / "export", tmp_path / "failed", ignore=shutil.ignore_patterns(".lock"))
    shutil.copytree(earlier, exp / "export-failed")
    earlier.rename(exp / "export/failed")
    (exp / "export/notes.txt").write_text("mine")
    flags = "--stage", 3, "--data-dir", prepared, "--suspects", "false", "--export", "true"
    assert "Export (exp/export): proven" in script("run.sh", *flags, cwd=tmp_path).out
    float32 = {name for name in MODEL_FILES if "int8" not in name}
    assert {path.name for path in (exp / "export").glob("[!.]*")} == {*float32, *OWN_FILES, "notes.txt"}
    assert not (exp / "export-failed").exists()
    assert "12 of 12" in (exp / "report.html").read_text().partition('id="export"')[2]


@pytest.mark.slow
def test_without_data_the_export_is_not_called_proven(exported, exp, tmp_path):
    assert "not proven: there was no test audio" in export_copies(exported, exp, "--out-dir", tmp_path / "it's").err
    assert read_json(tmp_path / "it's/export.json")["status"] == "unproven"
    assert "nowhere/splits.json" in run("export", "--exp-dir", exp, "--data-dir", "nowhere", code=1).err


@pytest.mark.slow
def test_what_cannot_be_compared_is_listed(exported, exp, data):
    imported = list(read_jsonl(path := data / "manifests/cuts_test.jsonl.gz"))
    imported[1]["recording"]["sources"][0]["source"] = str(data / "gone.wav")
    del imported[2]["recording"]
    write_jsonl(path, imported)
    spoil(data, "test", n3=features_gone, n4=lambda cut, _: cut.update(duration=61))
    assert "not compared on 4 of test's" in export_copies(exported, exp).err  # it finds the data beside EXP
    assert "| 11 of 12 |" in (exp / "export/README.md").read_text()  # the checkpoint needs only the features
    assert "not compared on 4 of test's" in run("report", "--data-dir", data, "--exp-dir", exp).out
    record = read_json(exp / "export_check.json")
    assert list(record["not_compared"]["test"]) == ["test-001", "test-002", "test-003", "test-004"]
    assert [each["equal"] for each in record["comparisons"]] == [8, 8]


@pytest.mark.slow
def test_audio_in_shards_is_compared(exported, exp, prepared, tmp_path):
    from lhotse import CutSet

    (tmp_path / "shards").mkdir()
    CutSet.from_cuts(cuts(prepared, "test").values()).drop_features().to_eager().to_shar(
        tmp_path / "shards", {"recording": "flac"}, shard_size=5
    )
    prepare(tmp_path / "data", "--train", prepared.parent / "dev", "--test", tmp_path / "shards", stages=["fbank"])
    assert export_copies(exported, exp).out.count("12 of 12 utterances equal") == 2


def hide_sherpa_onnx():
    sys.modules["sherpa_onnx"] = None


@pytest.mark.slow
def test_an_export_of_the_last_release_is_replaced_but_for_what_was_edited(exported, exp):
    shutil.rmtree(exp / "export")
    shutil.copytree(ROOT / "tests/formats/v1_export", exp / "export")
    (exp / "export/tokens.txt").write_text("mine")
    export_copies(exported, exp)
    assert {path.name: path.read_text() for path in (exp / "export").glob("*~")} == {"tokens.txt.~1~": "mine"}


@pytest.mark.slow
def test_bad_usage(exp, data):
    before = contents(data / "lang_bpe")
    assert "would be written over" in run("export", "--exp-dir", exp, "--out-dir", data / "lang_bpe", code=2).err
    assert contents(data / "lang_bpe") == before
    assert "for a causal model" in run("export", "--exp-dir", exp, "--chunk-size", 16, code=2).err
    assert "has no Zipformer2" in run("export", "--icefall-recipe", data, "--check-options", code=2).err
    assert ".[export]" in run("export", setup=hide_sherpa_onnx, code=2).err


@pytest.mark.parametrize(
    ("precision", "differing", "utterances", "changed", "error_rate", "fails"),
    [
        ("float32", 3, 100, 1.01, 4.0, True),  # though its error rate is lower
        ("float32", 3, 100, 1.0, 6.0, False),
        ("float32", 2, 10, 20.0, 25.0, False),
        ("float32", 1, 1, 20.0, 25.0, True),
        ("int8", 30, 100, 9.0, 6.0, False),
        ("int8", 3, 100, 1.1, 6.1, True),
    ],
)
def test_the_tolerance(precision, differing, utterances, changed, error_rate, fails):
    counts, rates = (utterances, utterances - differing), (5.0, error_rate, 300, changed)
    comparison = Comparison("test", "ctc", precision, "wer", *counts, *rates, 1, 1, [Difference(*"abcd")] * differing)
    assert bool(comparison.problem(1.0)) == fails


def test_a_downloaded_model_keeps_its_tuned_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "exp-acme--ears/lm/graph/ctc-decoding.json", tuning := {"word_bonus": 2, "tuned_on": "dev"})
    assert _lm_tunings(tmp_path / "models--acme--ears/snapshots/0") == {"graph": {"ctc-decoding": tuning}}
