"""The verdict on made-up runs, each with the evidence for one kind of advice."""

import logging
from dataclasses import replace

import pytest
from pages import report

from recipe_guard.common.files import write_json, write_jsonl
from recipe_guard.common.history import History
from recipe_guard.data.layout import DataDir
from recipe_guard.data.text.word_counts import WordCounts, warn_if_too_small
from recipe_guard.report.facts import gather
from recipe_guard.report.verdict import judge, summarize
from recipe_guard.scoring.coverage import Coverage
from recipe_guard.suspects.listing import Ranking, write_ranking

PROSE = WordCounts(4.5, "word", 45_000, 7_000, 4_000)
DIGITS = WordCounts(0.4, "word", 2_500, 10, 0)
UNDERFIT = {"train": [2.0, 1.0, 0.6, 0.51], "dev": [2.0, 0.9, 0.56, 0.55]}  # flat at the end, as the rate anneals
OVERFIT = {"train": [2.0, 0.5, 0.2, 0.1], "dev": [2.0, 0.9, 0.8, 0.8]}
STALLED = {"train": [2.0, 2.0, 2.0, 2.0], "dev": [2.0, 2.0, 2.0, 2.0]}
PUBLISHED = "--finetune-from facebook/wav2vec2-base-960h"


def trained(exp, losses, dev_percent=None):
    exp.mkdir(exist_ok=True)
    history = History(exp)
    history.started(1)
    for epoch, (train, dev) in enumerate(zip(losses["train"], losses["dev"], strict=True), 1):
        history.losses("train", 100 * epoch, {"loss": train})
        history.losses("valid", 100 * epoch, {"loss": dev})
    if dev_percent is not None:
        history.dev_errors(400, 4, "wer", {"ctc": dev_percent})
    history.ended(None)


def decoded(exp, percent, method="greedy_search", wrong="ADO", leaks=(), **how):
    references = {f"u{n}": "ADA" for n in range(100)}
    hypotheses = {f"u{n}": wrong if n < percent else "ADA" for n in range(100)}
    Coverage("test", references, leaks=list(leaks)).score(hypotheses, exp / "decode/test" / method, how)


def verdict_of(exp, words=None):
    return judge(replace(gather(DataDir(exp / "no-data"), exp), word_counts=words), 0.05)


def says(advice, *parts):
    """One piece of advice for each part, in this order."""
    return len(advice) == len(parts) and all(part in each for part, each in zip(parts, advice, strict=True))


@pytest.mark.parametrize(
    ("percent", "level", "sentence"),
    [
        (0, "done", "makes no error in 100 words"),
        (2, "done", "about 1 error in every 50 words. That is good enough"),
        (9, "done", "needs correcting"),
        (63, "caution", "about 6 errors in every 10 words. That is too many"),
        (97, "caution", "next to nothing"),
    ],
)
def test_the_best_figure_is_explained_and_a_high_one_is_not_done(tmp_path, percent, level, sentence):
    trained(tmp_path, UNDERFIT)
    decoded(tmp_path, 100)
    decoded(tmp_path, percent, "ctc-greedy-search")
    verdict = verdict_of(tmp_path)
    assert (verdict.level, bool(verdict.advice)) == (level, percent > 5)
    assert says(verdict.reasons, sentence)


def test_a_leaked_figure_is_not_the_best(tmp_path):
    decoded(tmp_path, 40)
    decoded(tmp_path, 1, "modified_beam_search-lm", leaks=["the language model's text holds it"])
    assert says(verdict_of(tmp_path).reasons, "40.0%")


@pytest.mark.parametrize(
    ("losses", "words", "parts"),
    [
        (UNDERFIT, DIGITS, ["--num-epochs"]),
        (UNDERFIT, PROSE, ["4,000 of them are said only once", "--lm TEXT", "fell from 0.9 halfway to 0.55"]),
        (UNDERFIT, replace(PROSE, hours=20), ["--num-epochs", "--lm TEXT"]),
        (OVERFIT, DIGITS, ["8.0 times that on train"]),
        (STALLED, DIGITS, ["transcripts belong to their audio"]),
    ],
)
def test_the_advice_follows_the_losses_and_the_vocabulary(tmp_path, losses, words, parts):
    trained(tmp_path, losses)
    decoded(tmp_path, 58)
    assert says(verdict_of(tmp_path, words).advice, *parts)


def test_a_published_model_is_named_unless_the_run_started_from_one(tmp_path):
    trained(tmp_path, OVERFIT)
    decoded(tmp_path, 30)
    assert PUBLISHED in verdict_of(tmp_path, PROSE).advice[0]
    write_json(tmp_path / "made_from.json", {"base": {"from": "somewhere"}})
    advice = verdict_of(tmp_path, PROSE).advice[0]
    assert ("--finetune-from" in advice, "recipe-guard label" in advice) == (False, True)


@pytest.mark.parametrize(("oov", "parts"), [(0.5, []), (9.0, ["lacks 9.0% of the words"])])
def test_a_language_model_is_advised_once(tmp_path, oov, parts):
    decoded(tmp_path, 30, "ctc-decoding-lm", lm={"oov": oov})
    assert says(verdict_of(tmp_path, replace(PROSE, hours=20)).advice, *parts)


def test_doubts_about_the_transcripts_come_first(tmp_path):
    trained(tmp_path, UNDERFIT, dev_percent=4.0)
    decoded(tmp_path, 30, wrong="Ada,")
    write_ranking(tmp_path, Ranking([], 200, [], 0.1, 1.0, 20), ())
    parts = "100% of the errors are only of case", "doubts 20 of 200", "test is unlike it", "--num-epochs"
    assert says(verdict_of(tmp_path).advice, *parts)


@pytest.mark.parametrize(
    ("before", "level", "outcome"),
    [(30, "done", "helped"), (11, "done", "made no clear difference"), (0, "caution", "made it worse")],
)
def test_the_base_is_compared_and_is_no_score_of_the_run(tmp_path, before, level, outcome):
    decoded(tmp_path, 20)
    decoded(tmp_path, 10, "ctc-greedy-search")
    decoded(tmp_path, before, "base", base={"from": "some/model", "method": "ctc-greedy-search"})
    verdict = verdict_of(tmp_path)
    assert verdict.level == level
    went = f"training {outcome}. The WER went from {before}.00% with some/model to 10.00%"
    assert says(verdict.reasons, "the best WER is 10.0%", went)


def test_the_page_and_the_terminal_have_the_advice_the_base_and_the_stress(tmp_path):
    conditions = [{"description": "30 dB quieter", "percent": 46}, {"description": "in a room", "percent": 3}]
    decoded(tmp_path, 2, stress={"conditions": conditions, "noise_alone": {"clips": 20, "with_words": 17}})
    decoded(tmp_path, 14, "base", base={"from": "<b>model", "method": "greedy_search"})
    page = report(tmp_path / "data", tmp_path)
    advice = "The model is fragile: 46% errors 30 dB quieter, words in 17 of 20 clips of noise."
    assert f"What would help most {advice}" in page["header"]
    assert "with <b>model to" in page["header"]
    assert "test · greedy_search 14.00% 2.00% WER -12.00" in page["base"]
    assert "as it is 2.00% WER 30 dB quieter 46.00% WER in a room 3.00% WER noise alone words in 17" in page["stress"]
    facts = gather(DataDir(tmp_path / "data"), tmp_path)
    summary = "\n".join(summarize(facts, judge(facts, 0.05)))
    assert f"What would help most\n  1. {advice}" in summary
    assert "46.00% 30 dB quieter, 3.00% in a room; words in 17 of 20 clips" in summary


@pytest.mark.parametrize(
    ("text_of", "seconds", "warning"),
    [
        (lambda n: f"THE WORD{n}", 3, "10 minutes hold 201 different words, and 200 of them"),
        (lambda n: f"的{chr(0x4E00 + n)}", 3, "201 different characters"),
        (lambda n: f"THE WORD{n}", 400, None),
        (lambda n: f"THE WORD{n % 10}", 3, None),
    ],
)
def test_a_corpus_that_is_too_small_for_its_vocabulary_is_told_before_training(
    tmp_path, caplog, text_of, seconds, warning
):
    data, ids = DataDir(tmp_path), [(f"u{n}{copy}", n) for n in range(200) for copy in ("", "_sp0.9")]
    cuts = ({"id": name, "duration": seconds, "supervisions": [{"text": text_of(n)}]} for name, n in ids)
    write_jsonl(data.cuts("train"), cuts)
    with caplog.at_level(logging.WARNING):
        warn_if_too_small(data)
    assert warning in caplog.text and PUBLISHED in caplog.text if warning else not caplog.text
