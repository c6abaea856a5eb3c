"""`recipe-guard exec` on a decoding script with icefall's shapes, and `run.sh --icefall-recipe`."""

import importlib.util
import shutil

import pytest
import torch
from builders import features_gone, no_supervision, score, speech_dir, spoil, tiny_cut, two_supervisions
from commands import prepare, run, script
from scripts import NAN, TOY, checkpoint, train_toy

from recipe_guard.common.files import read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

GREEDY = "ctc-greedy-search"


@pytest.fixture
def exp(once, prepared, tmp_path):
    flags = "--use-ctc", 1, "--num-epochs", 12, "--width", 32, "--max-duration", 3
    trained = once("toy", lambda folder: train_toy(prepared, folder, *flags))
    (tmp_path / "exp").mkdir()
    shutil.copy(trained / "epoch-12.pt", tmp_path / "exp")
    return tmp_path / "exp"


def decode(data, exp, *flags, guards=None, name="decode.py", **options):
    guards = ("--test-cuts", data / "fbank/cuts_test.jsonl.gz") if guards is None else guards
    places = "--exp-dir", exp, "--lang-dir", data / "lang_bpe", "--manifest-dir", data / "fbank"
    return run("exec", *guards, TOY / name, *places, "--epoch", 12, "--width", 32, *flags, **options)


def recognised(exp, name="test"):
    return [line.split()[0] for line in (exp / f"recogs-{name}.txt").read_text().splitlines()]


def test_own_data_is_decoded_once_under_its_own_name(prepared, exp):
    assert f"test, {GREEDY}: %WER" in decode(prepared, exp).out
    result = score(exp, GREEDY)
    assert (result["expected"], result["decoded"]) == (12, 12)
    assert result["wer"] < 50
    assert [path.name for path in exp.glob("recogs-*")] == ["recogs-test.txt"]


def test_a_models_labels_are_neither_test_nor_dev(data, exp, tmp_path):
    for split in ("dev", "test"):
        spoil(data, split, n1=lambda cut, _: cut.update(id="talk-model-labelled"))
    assert "talk-model-labelled is one of a model's labels" in decode(data, exp, code=2).err
    assert "talk-model-labelled is one of a model's labels" in train_toy(data, tmp_path / "new", code=2).err


def test_evaluate_hears_what_the_script_heard(prepared, exp):
    decode(prepared, exp)
    run("evaluate", "--exp-dir", exp, "--icefall-recipe", TOY, "--test", prepared.parent / "test", "--nj", 1)
    (evaluated,) = exp.glob(f"decode/*-test/{GREEDY}")
    assert "There is no difference" in run("compare", exp / "decode/test" / GREEDY, evaluated).out


def test_a_language_model_and_hotwords_guide_a_recipes_model_beside_its_own_search(prepared, exp, tmp_path):
    (hotwords := tmp_path / "hotwords").write_text("STOP\n")
    run("icefall-decode", TOY, "--data-dir", prepared, "--exp-dir", exp, "--lm", "train", "--hotwords", hotwords)
    own, guided = score(exp, GREEDY), score(exp, "ctc-decoding-lm-hotwords")
    assert (guided["decoded"], guided["lm"]["tuned_on"], guided["hotwords"]["phrases"]) == (12, "dev", ["STOP"])
    assert guided["errors"] <= own["errors"]


def test_the_scripts_own_sets_are_scored_with_short_clips_padded_and_joint_cuts_split(data, exp):
    spoil(data, "test", n1=tiny_cut, n2=two_supervisions)
    assert "Padded 1 short clip: test-001" in decode(data, exp, guards=()).err
    assert score(exp, GREEDY, "test-clean")["decoded"] == len(recognised(exp, "test-clean")) == 13
    assert [score(exp, GREEDY, name)["decoded"] for name in ("dev-too", "train-too")] == [16, 90]


def test_the_recipes_post_processing_applies(data, exp):
    decode(data, exp)
    before = score(exp, GREEDY)
    spoil(data, "test", n1=lambda cut, _: cut["supervisions"][0].update(text=f"UH {cut['supervisions'][0]['text']}"))
    decode(data, exp)
    assert [score(exp, GREEDY)[name] for name in ("errors", "ref_words")] == [before["errors"], before["ref_words"]]


def test_post_processed_scores_are_out_of_date_only_when_the_transcripts_change(data, exp):
    first, *rest = read_jsonl(references := data / "references/test.jsonl")
    write_jsonl(references, [first | {"text": f"UH {first['text']}"}, *rest])
    spoil(data, "test", n0=lambda cut, _: cut["supervisions"][0].update(text=f"UH {first['text']}"))
    decode(data, exp)
    assert "OUT OF DATE" not in run("report", "--data-dir", data, "--exp-dir", exp).text
    write_jsonl(references, [first | {"text": "CORRECTED"}, *rest])
    assert "OUT OF DATE" in run("report", "--data-dir", data, "--exp-dir", exp).text


def test_what_is_lost_costs_only_itself_counts_as_deleted_and_exits_1(data, exp):
    spoil(data, "test", n1=NAN, n2=features_gone, n3=no_supervision)
    flags = "--fail-on", "test-004", "--forget", "test-005"
    assert "only 7 of 12 were decoded" in decode(data, exp, *flags, code=1).err
    result = score(exp, GREEDY)
    assert result["missing"] == sorted(result["why_missing"]) == [f"test-00{number}" for number in range(1, 6)]
    assert result["deletions"] >= 5
    assert len(recognised(exp)) == 12  # the script's own WER covers them too
    decode(data, exp, *flags, guards=("--test-cuts", data / "fbank/cuts_test.jsonl.gz", "--allow-missing", "true"))


def test_audio_that_a_streaming_script_cannot_use_costs_only_itself(data, exp):
    def audio_gone(cut, _):
        cut["recording"]["sources"][0]["source"] = str(data / "gone.wav")

    spoil(data, "test", n1=audio_gone, n2=lambda cut, _: cut.pop("recording"))
    assert "only 10 of 12 were decoded" in decode(data, exp, name="streaming_decode.py", code=1).err
    result = score(exp, GREEDY)
    assert result["missing"] == ["test-001", "test-002"]
    assert "gone.wav" in result["why_missing"]["test-001"]
    assert result["wer"] < 70
    assert len(recognised(exp)) == 12


def test_an_utterance_scored_twice_exits_1(prepared, exp):
    assert "more than one utterance has the id test-003" in decode(prepared, exp, "--repeat", "test-003", code=1).err


def test_a_search_that_always_fails_shows_its_own_error(prepared, exp):
    everything = " ".join(f"test-{number:03d}" for number in range(12))
    assert "AssertionError" in decode(prepared, exp, "--fail-on", everything, code=1, traceback=True).err


@pytest.mark.k2
def test_a_large_vocabulary_gets_the_modified_topology_and_no_token_twice(prepared, exp):
    decode(prepared, exp)
    done = decode(prepared, exp, "--decoding-method", "ctc-decoding", "--max-token", 4999)
    assert "modified, with 19,998 arcs" in done.err
    greedy, searched = ((exp / "decode/test" / method / "hyp.txt").read_text() for method in (GREEDY, "ctc-decoding"))
    assert searched == greedy


def test_the_stand_in_is_announced_and_explains_what_it_lacks(prepared, exp):
    guards = "--backend", "builtin"
    done = decode(prepared, exp, "--decoding-method", "ctc-decoding", guards=guards, code=1)
    assert "stand-in for k2, because --backend is builtin" in done.err
    assert "k2.ctc_topo needs the real k2" in done.err
    assert ("stand-in" in run("exec", "--dry-run", TOY / "decode.py").out) == (not importlib.util.find_spec("k2"))


def test_run_sh_takes_a_kaldi_directory_to_a_score_and_resumes(tmp_path):
    sources = [
        part
        for split, count in [("train", 30), ("dev", 4), ("test", 5)]
        for part in (f"--{split}", speech_dir(tmp_path / split, count))
    ]
    command = *sources, "--icefall-recipe", TOY
    done = script("run.sh", *command, "--num-epochs", 1, "--", "--width", 24, "--use-ctc", 1, cwd=tmp_path)
    assert "MUSAN is off" in done.err
    assert score(tmp_path / "exp", GREEDY)["decoded"] == 5
    assert "decode.py" not in done.err
    assert (tmp_path / "exp/suspects.txt").exists()

    (tmp_path / "test/test-002.wav").write_bytes(b"not audio")
    flags = "--num-epochs", 2, "--decoding-method", GREEDY, "--", "--width", 24
    assert "--start-epoch=2" in script("run.sh", *command, *flags, cwd=tmp_path, code=1).err
    assert checkpoint(tmp_path / "exp/epoch-2.pt")["cur_epoch"] == 2
    assert list(score(tmp_path / "exp", GREEDY)["why_missing"]) == ["test-002"]


def test_a_search_or_a_model_that_we_lack_is_left_to_the_recipes_scripts(prepared, exp):
    flags = "--data-dir", prepared, "--exp-dir", exp
    assert "is not one of greedy_search" in run("decode", *flags, "--decoding-method", "nbest", code=2).err
    flags += "--icefall-recipe", TOY
    assert "has the method nbest" in run("decode", *flags, "--decoding-method", "nbest", "--check-options", code=2).err
    torch.save(checkpoint(exp / "epoch-12.pt") | {"subsampling_factor": 8}, exp / "epoch-12.pt")
    assert "own scripts decode, since it does not subsample" in run("decode", *flags).err
    assert score(exp, GREEDY)["decoded"] == len(recognised(exp)) == 12


def test_an_experiment_of_another_model_or_tokenizer_is_refused(prepared, trained, exp, tmp_path):
    assert "own Conformer" in run("icefall-decode", TOY, "--data-dir", prepared, "--exp-dir", trained, code=2).err
    assert "Train first" in run("icefall-decode", TOY, "--data-dir", prepared, "--exp-dir", tmp_path, code=1).err
    assert "has no train.py" in run("icefall-train", tmp_path, "--data-dir", prepared, code=2).err
    assert "has no --use-bf16" in run("icefall-train", TOY, "--data-dir", prepared, "--use-bf16", "true", code=2).err
    other = tmp_path / "data"
    prepare(other, "--train", speech_dir(tmp_path / "a", 2), "--dev", speech_dir(tmp_path / "b", 2))
    shutil.copy(prepared / "lang_bpe/bpe.model", exp)
    assert "another tokenizer" in run("icefall-train", TOY, "--data-dir", other, "--exp-dir", exp, code=2).err
