import random
import resource
import unicodedata
from pathlib import Path

import kaldialign
import pytest
from builders import kaldi_dir
from commands import run

from recipe_guard.common.files import read_json
from recipe_guard.scoring import error_rates


def score(tmp_path, ref, hyp, *flags, code=0):
    kaldi_dir(tmp_path, ref=ref, hyp=hyp)
    return run("score", tmp_path / "ref", tmp_path / "hyp", *flags, code=code)


def test_counts_and_files(tmp_path):
    kaldi_dir(tmp_path, utt2spk=["a anna", "b anna", "c ben", "d ben"])
    ref, hyp = ["a THE CAT SAT", "b ON * MAT", "c", "d ﬁn"], ["d fin", "a THE BAT SAT DOWN", "b ON MAT", "c UM"]
    done = score(tmp_path, ref, hyp, "--utt2spk", tmp_path / "utt2spk", "--out-dir", tmp_path / "out")
    assert "%WER 71.43 [ 5 / 7, 2 ins, 1 del, 2 sub ]" in done.out
    assert "anna: %WER 50.00 [ 3 / 6 ]" in done.out
    assert read_json(tmp_path / "out/score.json")["cer"] == pytest.approx(100 * 10 / 17, abs=1e-3)
    assert (
        "a:\tref=['THE', 'CAT', 'SAT']\na:\thyp=['THE', 'BAT', 'SAT', 'DOWN']\n"
        in (tmp_path / "out/recogs.txt").read_text()
    )
    report = (tmp_path / "out/errs.txt").read_text()
    assert report.startswith(
        "%WER = 71.43\nErrors: 2 insertions, 1 deletions, 2 substitutions, over 7 reference words (4"
    )
    assert all(line in report for line in ["a:\tTHE (CAT->BAT) SAT (*->DOWN)\n", "1   CAT -> BAT\n", "CAT   0 1 1 0\n"])


def test_part_of_a_test_set_is_not_a_result(tmp_path):
    lines = [f"u{n} GO LEFT" for n in range(400)]
    done = score(tmp_path, lines, lines[:150], code=1)
    assert "only 150 of 400 were decoded" in done.err
    assert "%WER 62.50" in done.out
    assert "%WER 62.50" in score(tmp_path, lines, lines[:150], "--allow-missing", "true").out


def test_repeated_and_unknown_ids_are_refused(tmp_path):
    assert "hyp:3: the id a is repeated" in score(tmp_path, ["a X", "b Y"], ["a X", "b Y", "a X"], code=1).err
    assert "ref:2: the id a is repeated" in score(tmp_path, ["a X", "a Y"], ["a X"], code=1).err
    assert "lacks: a_dup0" in score(tmp_path, ["a X"], ["a X", "a_dup0 X"], code=1).err


def test_the_interval_is_that_of_a_binomial():
    references = {f"u{n}": "YES" for n in range(1000)}
    hypotheses = {name: "NO" if n % 5 == 0 else "YES" for n, name in enumerate(references)}
    half_width = 196 * (0.2 * 0.8 / 1000) ** 0.5
    interval = error_rates.score(error_rates.align(references, hypotheses, {}))["wer_ci95"]
    assert interval == pytest.approx([20 - half_width, 20 + half_width], abs=0.25)


def result_of(ref, hyp):
    return error_rates.score(error_rates.align({"a": ref}, {"a": hyp}, {}))


@pytest.mark.parametrize("text", ["tiếng Việt 한국어", "ガラスが"])
def test_composed_and_decomposed_text_are_the_same(text):
    composed, decomposed = (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
    for result in (result_of(composed, decomposed), result_of(decomposed, composed)):
        assert (result["wer"], result["cer"], result["ref_characters"]) == (0, 0, len(composed.replace(" ", "")))


@pytest.mark.parametrize(
    ("ref", "hyp", "errors", "units"),
    [
        ("我用iPhone打电话", "我用 iPad 打电话", 1, 6),
        ("楼市 成交", "楼 市成 交", 0, 4),
        ("please call 小明 tomorrow，ok", "please call 小名 tomorrow，ok", 1, 7),
        ("コーヒーです", "コヒーです", 1, 6),
        ("น้ำ\u200bมา", "นำมา", 1, 5),
    ],
)
def test_the_units_are_unspaced_characters_and_other_words(ref, hyp, errors, units):
    result = result_of(ref, hyp)
    assert (result["metric"], result["cer_errors"], result["ref_characters"]) == ("cer", errors, units)


def test_only_the_references_choose_the_metric():
    assert result_of("GO LEFT", "你好你好")["metric"] == result_of("GO " * 50 + "北京", "")["metric"] == "wer"


def test_the_cer_leads_in_every_output(tmp_path):
    ref = [f"u{n} 零一二三四" for n in range(100)]
    hyp = [f"u{n} 零一二三{'四' if n % 2 else '五'}" for n in range(100)]
    kaldi_dir(tmp_path, utt2spk=[f"u{n} li" for n in range(100)])
    done = score(tmp_path, ref, hyp, "--utt2spk", tmp_path / "utt2spk", "--out-dir", tmp_path / "out")
    assert done.out.startswith("li: %CER 10.00 [ 50 / 500 ]\n%CER 10.00 [ 50 / 500, 0 ins, 0 del, 50 sub ] (95%: 8.")
    result = read_json(tmp_path / "out/score.json")
    assert result["cer_ci95"] == pytest.approx([10 - 1.96, 10 + 1.96], abs=0.15)
    assert (result["wer"], result["errors"], result["ref_words"]) == (50, 50, 100)
    report = (tmp_path / "out/errs.txt").read_text("utf-8")
    assert report.startswith("%CER = 10.00\n")
    assert all(part in report for part in ("reference characters", "u0:\t零 一 二 三 (四->五)\n", "50   四 -> 五\n"))
    assert "u0 零一二三五\n" in (tmp_path / "out/hyp.txt").read_text("utf-8")


def test_a_long_line_has_as_few_errors_as_kaldi_finds():
    draw = random.Random(0)
    ref = draw.choices("ABCDEFG", k=1500)
    hyp = [heard for word in ref for heard in draw.choice([[word], [word], [], ["X"], [word, "A"]])]
    (scored,) = error_rates.align({"a": " ".join(ref)}, {"a": " ".join(hyp)}, {})
    assert [list(filter(None, side)) for side in zip(*scored.alignment, strict=True)] == [ref, hyp]
    assert scored.errors == kaldialign.edit_distance(ref, hyp)["total"]


def allow_a_gigabyte_more():
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30), resource.RLIM_INFINITY))


def test_hours_in_one_line_need_little_memory_and_more_is_refused(tmp_path):
    words = [f"W{n % 977}" for n in range(30_000)]  # a full table of these would take 3.6 GB
    heard = [word if n % 10 else "X" for n, word in enumerate(words)]
    kaldi_dir(tmp_path, ref=[f"a {' '.join(words)}", "b GO"], hyp=[f"a {' '.join(heard)}", "b GO"])
    assert "%WER 10.00" in run("score", tmp_path / "ref", tmp_path / "hyp", setup=allow_a_gigabyte_more).out
    refused = score(tmp_path, ["a GO"], [f"a {'GO ' * 130_000}"], code=1)
    assert "hypothesis of a has 260,000 characters, and the limit for scoring one utterance is 250,000" in refused.err
