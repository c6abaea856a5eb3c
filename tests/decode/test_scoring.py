import itertools
import random
import resource
import unicodedata
from pathlib import Path

import kaldialign
import pytest
from builders import kaldi_dir
from commands import run
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from recipe_guard.common.files import read_json
from recipe_guard.scoring import error_rates
from recipe_guard.scoring.alignment import align
from recipe_guard.scoring.coverage import Coverage, read_reference_file
from recipe_guard.scoring.error_rates import ErrorRate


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


@pytest.mark.parametrize(
    ("hyp", "errors", "warning"),
    [
        ("a call Ada, Bob", 2, "differ from the references only in case"),
        ("a CALL ADA, BOB", 3, "differ from the references only in case"),
        ("a Call Ada Rob", 2, "case or punctuation makes 1 of 2 errors"),
    ],
)
def test_errors_of_case_and_punctuation_are_named(caplog, hyp, errors, warning):
    assert Coverage("ref", {"a": "Call Ada, bob"}).score({"a": hyp[2:]}, None, {})["errors"] == errors
    assert warning in caplog.text


def test_both_files_are_normalized_and_a_choice_of_wordings_stays_one(tmp_path):
    ref, hyp = ["Well, (uh) { it's / it is } Ada. (a)", "Good-bye! (b)"], ["well it is ada (a)", "Good night. (b)"]
    done = score(tmp_path, ref, hyp, "--normalize-text", "true")
    assert "[ 1 / 7, 0 ins, 0 del, 1 sub ]" in done.out
    assert "case" not in done.err


def test_the_interval_is_that_of_a_binomial():
    references = {f"u{n}": "YES" for n in range(1000)}
    hypotheses = {name: "NO" if n % 5 == 0 else "YES" for n, name in enumerate(references)}
    half_width = 196 * (0.2 * 0.8 / 1000) ** 0.5
    interval = error_rates.score(align(references, hypotheses, {}))["wer_ci95"]
    assert interval == pytest.approx([20 - half_width, 20 + half_width], abs=0.25)


def result_of(ref, hyp):
    return error_rates.score(align({"a": ref}, {"a": hyp}, {}))


@pytest.mark.parametrize("text", ["tiếng Việt 한국어", "ガラスが"])
def test_composed_and_decomposed_text_are_the_same(text):
    composed, decomposed = (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
    for result in (result_of(composed, decomposed), result_of(decomposed, composed)):
        assert (result["wer"], result["cer"], result["ref_characters"]) == (0, 0, len(composed.replace(" ", "")))


def test_the_shape_of_an_apostrophe_is_no_error():
    assert result_of("DON'T GO", "DON\u2019T GO")["errors"] == 0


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
    (scored,) = align({"a": " ".join(ref)}, {"a": " ".join(hyp)}, {})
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


def scored_with(hotwords, ref, hyp):
    return error_rates.score(align({"u": ref}, {} if hyp is None else {"u": hyp}, {}), hotwords)


@pytest.mark.parametrize(
    ("hotwords", "ref", "hyp", "on_hotwords", "on_the_rest"),
    [
        (["ADA"], "CALL ADA NOW", "CALL AID NOW", (1, 1), (0, 2)),
        (["ADA"], "CALL AID NOW", "CALL ADA NOW", (0, 0), (1, 3)),  # a false alarm costs the word that it replaced
        (["ADA"], "CALL NOW", "CALL ADA NOW", (1, 0), (0, 2)),
        (["ADA"], "CALL ADA", "UM CALL ADA", (0, 1), (1, 1)),
        (["ADA"], "CALL ADA", None, (1, 1), (1, 1)),
        (["ADA"], "CANADA", "CANON", (0, 0), (1, 1)),
        (["NEW YORK"], "A NEW CAR IN NEW YORK", "A FEW CAR IN NEW FORK", (1, 2), (1, 4)),
        (["NEW YORK"], "NEW YORK", "NEW UM YORK", (0, 2), (1, 0)),
        (["NEW YORK", "YORK CITY", "YORK"], "NEW YORK CITY", "NEW CITY", (1, 3), (0, 0)),
        (["北京"], "我去北京和南京", "我去背景和南京", (2, 2), (0, 5)),
        ([unicodedata.normalize("NFD", "JOSÉ")], "JOSÉ", "HOSE", (1, 1), (0, 0)),
    ],
)
def test_errors_and_units_on_hotwords_and_on_the_rest(hotwords, ref, hyp, on_hotwords, on_the_rest):
    parts = ErrorRate.by_hotwords(scored_with(hotwords, ref, hyp))
    assert [(rate.counts.errors, rate.counts.ref_units) for rate in parts.values()] == [on_hotwords, on_the_rest]


sentences = st.lists(st.sampled_from("ABC"), max_size=8).map(" ".join)


@given(st.lists(sentences, min_size=1, max_size=3), sentences, sentences)
def test_hotwords_and_the_rest_add_up_to_the_whole(hotwords, ref, hyp):
    result = scored_with(hotwords, ref, hyp)
    counts = [rate.counts for rate in ErrorRate.by_hotwords(result).values()]
    assert tuple(map(sum, zip(*counts, strict=True))) == ErrorRate.of(result).counts


def test_the_headline_gives_no_rate_for_a_hotword_that_was_never_said():
    line = error_rates.headline(scored_with(["ADA"], "CALL NOW", "ADA CALL NOW"))
    assert "on hotwords [ 1 / 0 ], on the rest 0.00 [ 0 / 2 ]" in line
    assert "hotwords" not in error_rates.headline(scored_with([], "CALL NOW", "CALL NOW"))


def test_the_headline_says_if_leaks_could_not_be_checked():
    assert error_rates.headline(result_of("GO", "GO") | {"leaks_checked": False}).endswith("fully checked for leaks")


def test_a_folder_of_the_users_keeps_their_files(tmp_path):
    out = kaldi_dir(tmp_path / "out", notes=["mine"])
    notes, flags = (out / "notes").rename(out / "notes.txt"), ("--out-dir", out, "--allow-missing", "true")
    score(tmp_path, ["a X", "b Y"], ["a X", "b Y"], *flags)
    score(tmp_path, ["a X", "b Y"], ["a X"], *flags)
    assert [read_json(folder / "score.json")["missing"] for folder in (out, out / "earlier")] == [["b"], []]
    (out / "errs.txt").write_text("annotated\n")
    assert "errs.txt would be written over" in score(tmp_path, ["a X"], ["a Z"], *flags, code=2).err
    assert (notes.read_text(), (out / "errs.txt").read_text()) == ("mine\n", "annotated\n")
    assert read_json(out / "score.json").items() >= {"expected": 2, "leaks": []}.items()


def trn_score(tmp_path, ref, hyp):
    (tmp_path / "ref").write_text(f"{ref} (anna-1)\n")
    return read_reference_file(tmp_path / "ref").score({"anna-1": hyp}, None, {})


@pytest.mark.parametrize(
    ("ref", "hyp", "errors", "words"),
    [  # as `sclite -D` counts them
        ("(UH) GO { OH / ZERO }", "GO ZERO", 0, 3),
        ("(UH) GO { OH / ZERO }", "UH GO OH", 0, 3),
        ("(UH) GO { OH / ZERO }", "UM GO NO", 2, 3),
        ("GO { UH / UM / @ } LEFT", "GO LEFT", 0, 2),
        ("[NOISE] GO (%HESITATION) LEFT", "GO LEFT", 0, 3),
        ("{ WE'RE / WE ARE } HERE (UH)", "WE ARE NEAR", 1, 4),
        ("(UH) GO", "", 1, 2),
        ("go left", "GO LEFT", 0, 2),
    ],
)
def test_optional_words_and_alternatives(tmp_path, ref, hyp, errors, words):
    result = trn_score(tmp_path, ref, hyp)
    assert (result["errors"], result["ref_words"]) == (errors, words)


@given(st.lists(st.lists(sentences, min_size=1, max_size=3), min_size=1, max_size=4), sentences)
def test_no_wording_has_fewer_errors_than_the_one_chosen(choices, hyp):
    (scored,) = align({"a": ""}, {"a": hyp}, {}, choices={"a": choices})
    wordings = (" ".join(each).split() for each in itertools.product(*choices))
    assert scored.errors == min(Levenshtein.distance(words, hyp.split()) for words in wordings)


def test_trn_files_are_scored_and_compared(tmp_path):
    ref = ["GO { LEFT / PORT } (s-1)", "GO (UH) RIGHT (s-2)", "(s-3)"]
    score(tmp_path, ref, ["GO WRITE (s-2)", "GO PORT (s-1)", " (s-3)"], "--out-dir", tmp_path / "a")
    score(tmp_path, ref, ["s-1 GO LEFT", "s-2 GO UH RIGHT", "s-3"], "--out-dir", tmp_path / "b")
    assert "s-2:\tGO (UH) (RIGHT->WRITE)" in (tmp_path / "a/errs.txt").read_text()
    assert "from 20.00% to 0.00% (1 to 0 errors in 5 words)" in run("compare", tmp_path / "a", tmp_path / "b").out
    assert "ref:4: the line does not end with its id" in score(tmp_path, [*ref, "GO ON"], ref, code=1).err


@pytest.mark.parametrize("ends", [["(LAUGHS)", "(LAUGHS)"], ["(LAUGHS)", "{ A / B }"], ["(A)", "(B)", "ON"]])
def test_brackets_in_a_kaldi_file_are_text(tmp_path, ends):
    (tmp_path / "text").write_text("".join(f"u{n} GO {end}\n" for n, end in enumerate(ends)))
    coverage = read_reference_file(tmp_path / "text")
    assert (list(coverage.texts.values()), coverage.choices) == ([f"GO {end}" for end in ends], {})
