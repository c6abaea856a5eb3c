"""The searches that a language model or hotwords guide, and the tuning of their weights."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_lms import ARPA, WORDS, arpa_of, load, speller_of, total

from recipe_guard.common.errors import RecipeError
from recipe_guard.decode import guided_search
from recipe_guard.decode.automaton import Fusion
from recipe_guard.decode.ctc_search import guided_ctc_search
from recipe_guard.decode.guidance import Guidance
from recipe_guard.decode.guided_search import GuidedSearch, likeliest_labels, likeliest_of_ctc
from recipe_guard.decode.hotwords import Hotwords
from recipe_guard.decode.options import USUAL_WEIGHTS, Weights
from recipe_guard.decode.tuning import search_weights


def best_tokens(head, log_probs, fusions, beam=625):
    if head == "ctc":
        return guided_ctc_search([log_probs], beam, fusions)[0].tokens

    def likeliest(time, utterances, contexts):  # of a transducer that pays no heed to its context
        return likeliest_labels(log_probs[time].repeat(len(contexts), 1))

    search = GuidedSearch(1, 4, beam, fusions)
    search.advance(likeliest, [len(log_probs)])
    ((labels, _),) = search.best_paths()
    return list(filter(None, labels))


@pytest.mark.parametrize("way", ["ctc", "transducer"])
@pytest.mark.also_with_k2
def test_a_model_of_words_guides_a_model_of_characters(tmp_path, caplog, way):
    """Only the right words explain the sentence: the longest match would begin with 研究生."""
    speller = speller_of("char", ("研究生命名的起源",), 30)
    table = {(word,): (-2, -1) for word in ("<s>", "</s>", "研究", "研究生", "生命", "名", "的", "起源")}
    lm = load(tmp_path, arpa_of(table | {("研究", "生命"): (-0.1, 0), ("生命", "的"): (-0.1, 0)}), speller=speller)
    assert "cannot spell" not in caplog.text
    assert lm.examine(["生命的起源研"])[0]["oov_words"] == 1
    said, misheard = speller.tokenizer.encode(["研究生命的起源", "研究生名的起源"])
    log_probs = torch.full((len(said), len(speller.tokenizer)), -20.0)
    log_probs[range(len(said)), said], log_probs[range(len(said)), misheard] = -2, -0.1
    assert [best_tokens(way, log_probs, [Fusion(lm.graph, scale)], 4) for scale in (0, 0.5)] == [misheard, said]


phrases = st.lists(st.sampled_from(WORDS[:4]), min_size=1, max_size=3).map(tuple)


@pytest.mark.parametrize("kind", ["unigram", "char"])
@given(st.dictionaries(phrases, st.integers(-2, 3), min_size=1, max_size=6), st.lists(st.sampled_from(WORDS[:5])))
def test_each_whole_hotword_earns_its_score_for_each_token_and_nothing_else_does(kind, scores, words):
    speller = speller_of(kind)
    hotwords = Hotwords.load([f"{' '.join(phrase)} :{score}" for phrase, score in scores.items()], speller, 1.5)
    found = [tuple(words[start:end]) for start, end in itertools.combinations(range(len(words) + 1), 2)]
    expected = sum(scores[each] * sum(map(len, speller.words(" ".join(each)))) for each in found if each in scores)
    assert total(hotwords.fusion, " ".join(words), speller) == pytest.approx(expected, abs=1e-3)


def test_a_file_of_hotwords_is_read_as_users_write_it(tmp_path):
    (path := tmp_path / "names").write_text("\ufeffAbba\r\n\r\n cab  ab\t:2.5 \r\nbaz\r\nb : 3\r\n", newline="")
    hotwords = Hotwords.load(path, speller_of(), 1.5)
    assert (hotwords.scores, hotwords.unspellable) == ({"ABBA": 1.5, "CAB AB": 2.5, "B": 3}, ["baz"])
    for content, message in [
        ("AB\nCAB :high", "names:2: the score 'high'"),
        ("AB :nan", "'nan'"),
        ("\n", "no hotword"),
        ("AB, CAB, BA", "names:1: the line looks like a list"),
        ("AB\n" + "CAB " * 20_000, "names:2: the line has 79,999 characters, and the limit for a hotword is 200"),
    ]:
        path.write_text(content)
        with pytest.raises(RecipeError, match=message):
            Hotwords.load(path, speller_of(), 1.5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("head", ["ctc", "transducer"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.also_with_k2
def test_a_wide_beam_finds_the_best_sum_of_all_three_scores(tmp_path, monkeypatch, seed, head, device):
    speller, usable = speller_of("char"), [0, 3, 4, 5, 6]
    automata = load(tmp_path, ARPA, speller=speller).graph, Hotwords.load(["BA", "A B"], speller, 1.0).fusion.automaton
    fusions, generator = (Fusion(automata[0], 0.4, 3.0), Fusion(automata[1])), torch.manual_seed(seed)
    added = cache(lambda tokens: sum(total(each, tokens, speller) for each in fusions))
    paths, best, unguided = np.array(list(itertools.product(usable, repeat=4))), (), ()
    while best == unguided:
        log_probs, totals = torch.full((4, 7), -1000.0), {}
        log_probs[:, usable] = (2 * torch.randn(4, 5, generator=generator)).log_softmax(1)
        for labels, log_prob in zip(paths.tolist(), log_probs.numpy()[range(4), paths].sum(1), strict=True):
            tokens = tuple(filter(None, (label for label, _ in itertools.groupby(labels)) if head == "ctc" else labels))
            totals[tokens] = np.logaddexp(totals.get(tokens, -math.inf), log_prob)
        best, unguided = max(totals, key=lambda tokens: totals[tokens] + added(tokens)), max(totals, key=totals.get)

    monkeypatch.setattr(guided_search, "_BEAM", 50.0)
    assert best_tokens(head, log_probs.to(device), fusions) == list(best)


def test_a_ctc_path_has_its_frames_and_does_not_depend_on_the_batch(tmp_path):
    fusions, generator = [Fusion(load(tmp_path, ARPA).graph, 0.5, 1.0)], torch.manual_seed(0)
    size = len(speller_of().tokenizer)
    batch = [(4 * torch.randn(length, size, generator=generator)).log_softmax(1) for length in (9, 1, 60, 0, 9)]
    together = guided_ctc_search(batch, 5, fusions)
    assert together == [guided_ctc_search([each], 5, fusions)[0] for each in batch]
    assert len((path := together[2]).tokens) > 10
    assert all(batch[2][frame, token] <= best for token, frame, best in zip(*vars(path).values(), strict=True))


def test_a_search_finds_the_same_path_whatever_the_pieces_that_it_is_fed(tmp_path):
    fusions, found = [Fusion(load(tmp_path, ARPA).graph, 0.5, 1.0)], []
    log_probs = (4 * torch.randn(40, len(speller_of().tokenizer), generator=torch.manual_seed(0))).log_softmax(1)
    for size in (1, 7, 40):
        search = GuidedSearch(1, 0, 5, fusions)
        for piece in log_probs.split(size):
            search.advance(likeliest_of_ctc([piece]), [len(piece)])
            search.best_paths(has_ended=False)
        found.append(search.best_paths())
    assert found[0] == found[1] == found[2]


def test_a_strong_hotword_reaches_beyond_the_usual_beam():
    speller = speller_of("char")
    (heard,), (wanted,) = speller.words("A"), speller.words("B")
    log_probs = torch.full((1, len(speller.tokenizer)), -100.0)
    log_probs[0, heard[0]], log_probs[0, wanted[0]] = 0, -25
    for line in ("B :30", "A :-30"):
        guidance = Guidance(hotwords=Hotwords.load([line], speller, 1.0))
        assert best_tokens("ctc", log_probs, guidance.fusions("ctc-decoding")) == list(wanted)


def test_a_blank_penalty_brings_out_a_token_and_leaves_its_probability_as_it_was(tmp_path):
    log_probs, graph = torch.full((1, len(speller_of().tokenizer)), -100.0), load(tmp_path, ARPA).graph
    log_probs[0, 0], log_probs[0, 4] = -0.1, -2.5
    weak, strong = (guided_ctc_search([log_probs], 4, [Fusion(graph, 0, blank_penalty=each)])[0] for each in (2, 3))
    assert (weak.tokens, strong.tokens, strong.log_probs) == ([], [4], [-2.5])


def test_tuning_goes_downhill_keeps_what_is_given_and_prefers_the_usual_on_a_tie():
    def best(errors_of, head, **given):
        return next(iter(search_weights(lambda trials: [round(errors_of(*each)) for each in trials], head, given)))

    def bowl(scale, bonus, penalty, ilme):
        return 100 * abs(scale - 0.8) + 10 * abs(bonus - 4) + penalty + 10 * ilme

    def valley(scale, bonus, penalty, ilme):  # which no step of the scale alone could follow
        return 100 * abs(scale - 1) + 10 * abs(bonus) + 1000 * abs(penalty / 5 + ilme - 0.8 * scale)

    assert best(bowl, "ctc") == Weights(0.8, 4)
    assert best(bowl, "ctc", ngram_lm_scale=0.25, blank_penalty=0.3) == Weights(0.25, 4, 0.3)
    assert best(valley, "ctc") == Weights(1, 0, blank_penalty=4)
    assert best(valley, "transducer") == Weights(1, 0, ilme_scale=0.8)
    assert best(lambda *_: 7, "ctc") == USUAL_WEIGHTS
