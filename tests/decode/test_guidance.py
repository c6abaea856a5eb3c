"""Language models and hotwords as automata, each against a plain implementation of what it should compute."""

import gzip
import io
import itertools
import math
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
import sentencepiece as spm
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipe_guard.common.errors import RecipeError
from recipe_guard.decode import guided_search
from recipe_guard.decode.automaton import Fusion
from recipe_guard.decode.ctc_search import guided_ctc_search
from recipe_guard.decode.guidance import Guidance
from recipe_guard.decode.guided_search import GuidedSearch, extend, finish, likeliest_labels, likeliest_of_ctc
from recipe_guard.decode.hotwords import Hotwords
from recipe_guard.decode.lm import ngrams
from recipe_guard.decode.lm.graph import _Histories
from recipe_guard.decode.lm.language_model import LanguageModel
from recipe_guard.decode.lm.text import estimate, read_text
from recipe_guard.decode.options import USUAL_WEIGHTS, Weights
from recipe_guard.decode.speller import Speller
from recipe_guard.decode.tuning import search_weights
from recipe_guard.models.tokenizer import Tokenizer

WORDS = ["A", "AB", "ABBA", "B", "BA", "CAB"]
ARPA = """made by hand

\\data\\
ngram 1=5
ngram 2=2

\\1-grams:
-99\t<s>\t-0.3
-0.5\t</s>
-0.6\tab\t-0.2
-0.7\tabba
-0.9\tcab

\\2-grams:
-0.1\t<s> ab
-0.4\tab cab

\\end\\
"""


@cache
def speller_of(kind="unigram", texts=tuple(WORDS), size=9):
    model = io.BytesIO()
    special = {"user_defined_symbols": ["<blk>", "<sos/eos>"], "unk_id": 2, "bos_id": -1, "eos_id": -1}
    settings = {"model_type": kind, "vocab_size": size, "hard_vocab_limit": False, "minloglevel": 2}
    spm.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=model, **special, **settings)
    return Speller(Tokenizer(model.getvalue()), "upper")


def load(folder, content, order=3, speller=None, name="lm.txt"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return LanguageModel.load(folder / name, order, speller or speller_of(), folder)


def total(fusion, text, speller=None):
    """`text` may be tokens."""
    state, score = fusion.automaton.start, 0.0
    for token in (speller or speller_of()).tokenizer.encode([text])[0] if isinstance(text, str) else text:
        state, added = extend(fusion, state, token, False)
        score += added
    return float(score + finish(fusion, state))


def sentences(draw, count, longest=6):
    return [draw.choices(WORDS, [8, 4, 2, 2, 1, 1], k=draw.randint(1, longest)) for _ in range(count)]


def arpa_of(table):
    """From each n-gram's log probability and back-off weight."""
    lines, counts = [], Counter(map(len, table))
    for n in counts:
        lines += [f"\\{n}-grams:", *(f"{p} {' '.join(each)} {b}" for each, (p, b) in table.items() if len(each) == n)]
    return "\n".join(["\\data\\", *(f"ngram {n}={count}" for n, count in counts.items()), *lines, "\\end\\"])


def backing_off(table, order, words):
    """The logarithm to base 10 of a sentence's probability, by the definition of the ARPA format."""

    def of(ngram):
        return table[ngram][0] if ngram in table else table.get(ngram[:-1], (0, 0))[1] + of(ngram[1:])

    words = ("<s>", *words, "</s>")
    return sum(of(words[max(end - order, 0) : end]) for end in range(2, len(words) + 1))


@pytest.mark.parametrize("kind", ["unigram", "bpe", "char"])
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_the_graph_of_a_pruned_arpa_file_gives_its_probabilities(tmp_path, order, kind):
    draw, levels = random.Random(order), [[(word,) for word in ("<s>", "</s>", *WORDS)]]
    for _ in range(1, order):
        longer = [(*history, word) for history in levels[-1] if history[-1] != "</s>" for word in ("</s>", *WORDS)]
        levels.append(draw.sample(longer, len(longer) // 2))
    table = {ngram: (-3 * draw.random(), draw.uniform(-1, 0.3)) for level in levels for ngram in level}
    speller = speller_of(kind)
    fusion = Fusion(load(tmp_path, arpa_of(table), speller=speller).graph, 0.5, 2.0)
    for words in [[], *sentences(draw, 40)]:
        expected = 0.5 * math.log(10) * backing_off(table, order, words) + 2.0 * len(words)
        assert total(fusion, " ".join(words), speller) == pytest.approx(expected, abs=1e-3)


def kneser_ney(text, order):
    """P(word | history), straight from Chen and Goodman's formulas."""
    padded = [("<s>", *words, "</s>") for words in text]
    raw = Counter(each[at : at + n] for each in padded for n in range(1, order + 1) for at in range(len(each) - n + 1))
    preceded = Counter(ngram[1:] for ngram in raw)
    counts = {ngram: preceded[ngram] or count for ngram, count in raw.items() if ngram != ("<s>",)}

    @cache
    def discounts(length):
        n = Counter(count for ngram, count in counts.items() if len(ngram) == length)
        found = [k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] if n[1] and n[k] else 0 for k in (1, 2, 3)]
        return [0, *(found if all(0 < each < k for k, each in enumerate(found, 1)) else (0.5, 1, 1.5))]

    def probability(history, word):
        lower = probability(history[1:], word) if history else 0
        if not (seen := {ngram[-1]: count for ngram, count in counts.items() if ngram[:-1] == history}):
            return lower
        taken = {each: discounts(len(history) + 1)[min(count, 3)] for each, count in seen.items()}
        return (seen.get(word, 0) - taken.get(word, 0) + sum(taken.values()) * lower) / sum(seen.values())

    return probability


@pytest.mark.parametrize(("order", "count"), [(1, 60), (2, 60), (3, 60), (4, 200), (9, 12)])
def test_a_text_is_smoothed_by_modified_kneser_ney(tmp_path, order, count):
    draw = random.Random(0)
    text = [WORDS[:3], WORDS[3:], *sentences(draw, count, longest=4)]
    fusion, probability = Fusion(load(tmp_path, "\n".join(map(" ".join, text)), order).graph), kneser_ney(text, order)
    for words in sentences(draw, 20):
        padded = ("<s>", *words, "</s>")
        each = (probability(padded[max(at - order + 1, 0) : at], padded[at]) for at in range(1, len(padded)))
        assert total(fusion, " ".join(words)) == pytest.approx(sum(map(math.log, each)), abs=1e-3)


@pytest.mark.parametrize("most", [250, 100, 20, 0])
def test_a_large_model_loses_its_rarest_ngrams_and_none_of_its_probability(tmp_path, monkeypatch, most):
    (path := tmp_path / "lm.txt").write_text("\n".join(map(" ".join, sentences(random.Random(0), 300))))
    whole = estimate(text := read_text(path, speller_of()), 4)
    monkeypatch.setattr("recipe_guard.decode.lm.text._MOST_NGRAMS", most)
    pruned = estimate(text, 4)
    assert most / 2 <= len(pruned.keys) - pruned.ends[1] <= most < len(whole.keys) - whole.ends[1]
    histories, words = _Histories(pruned), np.arange(size := len(pruned.spellings))
    for history in range(histories.count):
        rows, weights = histories.look_up(pruned.keys, size, np.full(size, history), words)
        assert np.exp(weights + pruned.log_probs[rows]).sum() == pytest.approx(1)


def test_an_unknown_word_is_possible_and_costs_more_than_a_known_one(tmp_path):
    fusion = Fusion(load(tmp_path, ARPA).graph)
    for unknown in ("ABB", "ABBAB", "C"):  # the beginning of a known word, more than one, and neither
        assert -40 < total(fusion, f"AB {unknown} CAB") < total(fusion, "AB ABBA CAB")


def test_in_a_script_without_spaces_each_character_is_a_word(tmp_path):
    speller = speller_of("char", ("我用电话打", "IPHONE"), 30)
    lm = load(tmp_path, "我用iPhone打电话\n我打电话\n", speller=speller)
    assert lm.examine(["用 IPHONE 打打", "PHONE电话"])[0]["oov_words"] == 1
    assert total(Fusion(lm.graph), "我打电话", speller) > total(Fusion(lm.graph), "我电打话", speller)
    hotwords = Hotwords.load(["电话", "iPhone :2"], speller, 1.0).fusion
    assert total(hotwords, "我用IPHONE打电话打电", speller) == pytest.approx(6 * 2 + 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\data\\", "", r":18: expected \\data"),
        ("ngram 2=2", "ngram 3=2", r":5: expected \\1-grams:, and found ngram 3=2"),
        ("ngram 2=2", "ngram 2=3", ":18: the header promises 3 2-grams, and there were 2"),
        ("-0.7\t", "nan\t", ":11: 'nan' is not a log probability"),
        ("-0.7\t", "0.7\t", ":11: '0.7' is not a log probability"),
        ("ab\t-0.2", "ab\t-0,2", ":10: '-0,2' is not a back-off weight"),
        ("ab cab", "ab", ":16: expected a log probability, 2 words"),
        ("ab cab", "ab ba", ":16: the word 'ba' is not among the 1-grams"),
        ("ab cab", "<s> ab", ":16: the n-gram is repeated from line 15"),
        ("abba", "ab", ":11: the n-gram is repeated from line 10"),
        ("\\end\\", "", r":18: the file ends without \\end"),
        ("ab", "\u2581ab", "a model of sentencepiece's tokens"),
        ("ab", "xy", "cannot spell 100% of the words, such as 'xy'"),
        ("ngram 2=2", "ngram 2=9000000000000", r"9,000,000,000,005 n-grams .* would take about [\d,.]+ GB"),
    ],
)
def test_a_faulty_arpa_file_is_named_by_line(tmp_path, old, new, message):
    with pytest.raises(RecipeError, match=message):
        load(tmp_path, ARPA.replace(old, new))


@pytest.mark.parametrize(
    ("spare", "message"), [(1000, "Counting the n-grams of 50 words"), (9500, r"up to \d+ states")]
)
def test_what_would_not_fit_is_refused(tmp_path, monkeypatch, spare, message):
    monkeypatch.setattr(ngrams, "available_bytes", lambda: spare)
    with pytest.raises(RecipeError, match=message):
        load(tmp_path, " ".join(WORDS * 4 + WORDS[::-1] * 4), speller=speller_of("char"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.txt", "\ufeffAB CAB\r\n\r\nBA  A\r\nAB\r\n".encode("utf-16")),
        ("lm.txt.gz", gzip.compress(b"AB CAB\nBA A\nAB", mtime=0)),  # parallel workers must get the same test id
        ("prose.txt", '"Ab, cab!"\nBa -- a.\n...\nab'),
        ("quoted.txt", "\u2018Ab cab\u2019\nBA A\nAB"),
        ("marked.txt", "<s> AB CAB </s>\n<s> BA A </s>\n<s> AB </s>"),
        ("text", "utt1 AB CAB\nutt2 BA A\nutt3\tAB"),
    ],
)
def test_a_text_as_users_have_it_gives_the_same_model(tmp_path, name, content):
    clean, other = load(tmp_path, "AB CAB\nBA A\nAB\n"), load(tmp_path, content, name=name)
    assert np.array_equal(clean.graph.arcs, other.graph.arcs)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n \n", "has no words"), (b"AB\nCAB \xe9\n", ":2: the line is not UTF-8"), (b"AB\nXY YZ", "'XY' in line 2")],
)
def test_a_text_that_is_of_no_use_is_refused(tmp_path, content, message):
    with pytest.raises(RecipeError, match=message):
        load(tmp_path, content)


def test_a_graph_is_kept_until_its_inputs_change_or_it_is_damaged(tmp_path):
    first = load(tmp_path, "AB CAB")
    written = (path := first.folder / "graph.npz").stat().st_mtime_ns
    assert total(Fusion(load(tmp_path, "AB CAB").graph), "AB A") == total(Fusion(first.graph), "AB A")
    assert path.stat().st_mtime_ns == written
    others = load(tmp_path, "AB BA"), load(tmp_path, "AB CAB", 2), load(tmp_path, "AB CAB", speller=speller_of("char"))
    assert len({each.folder for each in (first, *others)}) == 4
    path.write_bytes(path.read_bytes()[:900])
    assert np.array_equal(load(tmp_path, "AB CAB").graph.arcs, first.graph.arcs)


def test_sentences_are_found_in_the_text_wherever_its_lines_break(tmp_path):
    lm = load(tmp_path, "B A AB BA\nCAB A B B\nAB AB\n")
    found, _ = lm.examine(["A AB BA CAB A B", "A AB BA CAB A A", "AB AB", "AB BA", "ABBA X", ""])
    assert found == {"oov": pytest.approx(100 * 2 / 18, abs=1e-3), "oov_words": 2, "sentences_in_text": 2}


def test_a_set_in_the_text_is_a_leak_and_sentences_that_recur_by_chance_are_none(tmp_path):
    draw = random.Random(0)
    text, fresh = ([" ".join(draw.choices(WORDS, k=draw.randint(1, 9))) for _ in range(count)] for count in (300, 80))
    found, leaks = load(tmp_path, "\n".join(text)).examine(fresh)
    assert (found["sentences_in_text"] > 10, leaks) == (True, [])
    for leaky in (text + fresh, fresh * 20):
        (leak,) = load(tmp_path, "\n".join(leaky)).examine(fresh)[1]
        assert leak == "the language model's text holds 80 of its 80 sentences"


@pytest.mark.parametrize("text", ["AB CAB BA", "AB [NOISE] CAB BA"])
def test_a_note_hides_no_leak_and_is_no_unknown_word(tmp_path, text):
    found, leaks = load(tmp_path, text).examine(["AB [NOISE] CAB BA"])
    assert (found["oov_words"], len(leaks)) == (0, 1)


def test_an_arpa_file_that_was_estimated_from_a_set_is_a_leak(tmp_path):
    words = ["A", "AB", "CAB", "B"]
    table = {tuple(words[at : at + n]): (-1, 0) for n in (1, 2, 3) for at in range(5 - n)}
    lm = load(tmp_path, arpa_of(table))
    (leak,) = lm.examine(["A AB CAB B", "B"])[1]
    assert leak == "the language model's ARPA file has every 3-gram of 1 of its 2 sentences"
    assert lm.examine(["A AB CAB A", "B"])[1] == []


CMU_PREAMBLE = b"\xa9 CMU\nIt starts at: \\data\\\nngram 1=n  # how many\n\\1-grams:\np w b\nand stops at: \\end\\\n"


@pytest.mark.parametrize(
    "publish",
    [
        lambda text: CMU_PREAMBLE + text.encode(),
        lambda text: text.replace("ngram 2=2", "ngram 2=2\nngram 3=0"),
        lambda text: text.replace("ngram 2=2", "ngram  2=    2\nngram 3=0").replace("\\end", "\\3-grams:\n\\end"),
        lambda text: text.replace("<unk>", "<UNK>").replace("s>", "S>"),
        lambda text: text.replace("<unk>", "[UNK]").replace("<s>", "!ENTER").replace("</s>", "!EXIT"),
        lambda text: text.replace("\t", " ").replace("\n", "\r\n"),
    ],
)
def test_an_arpa_file_as_a_toolkit_writes_it_gives_the_same_model(tmp_path, caplog, publish):
    text = ARPA.replace("1=5", "1=6").replace("-99\t", "-1.5\t<unk>\n-99\t")
    clean, other = (Fusion(load(tmp_path, each, name="model.lm").graph) for each in (text, publish(text)))
    assert all(total(clean, each) == pytest.approx(total(other, each)) for each in ("AB CAB", "C ABBA", ""))
    assert "cannot spell" not in caplog.text


def test_a_binary_model_is_named(tmp_path):
    with pytest.raises(RecipeError, match="binary model of KenLM's"):
        load(tmp_path, b"mmap lm format version 5\n" + bytes(range(256)))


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
