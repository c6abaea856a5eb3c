import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipe_guard.scoring import error_rates
from recipe_guard.scoring.error_rates import ErrorRate


def scored_with(hotwords, ref, hyp):
    return error_rates.score(error_rates.align({"u": ref}, {} if hyp is None else {"u": hyp}, {}), hotwords)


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
def test_errors_and_units_of_each_part(hotwords, ref, hyp, on_hotwords, on_the_rest):
    parts = ErrorRate.by_hotwords(scored_with(hotwords, ref, hyp))
    assert [(rate.counts.errors, rate.counts.ref_units) for rate in parts.values()] == [on_hotwords, on_the_rest]


sentences = st.lists(st.sampled_from("ABC"), max_size=8).map(" ".join)


@given(st.lists(sentences, min_size=1, max_size=3), sentences, sentences)
def test_the_parts_add_up_to_the_whole(hotwords, ref, hyp):
    result = scored_with(hotwords, ref, hyp)
    counts = [rate.counts for rate in ErrorRate.by_hotwords(result).values()]
    assert tuple(map(sum, zip(*counts, strict=True))) == ErrorRate.of(result).counts


def test_the_headline_gives_no_rate_for_a_hotword_that_was_never_said():
    line = error_rates.headline(scored_with(["ADA"], "CALL NOW", "ADA CALL NOW"))
    assert "on hotwords [ 1 / 0 ], on the rest 0.00 [ 0 / 2 ]" in line
    assert "hotwords" not in error_rates.headline(scored_with([], "CALL NOW", "CALL NOW"))
