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
    assert "150 hypotheses for 400 references" in done.err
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
