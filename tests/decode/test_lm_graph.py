"""A language model, from a text or an ARPA file to its automaton."""

import gzip
import math
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
from small_lms import ARPA, WORDS, arpa_of, backing_off, load, sentences, speller_of, total

from recipe_guard.common.errors import RecipeError
from recipe_guard.decode.automaton import Fusion
from recipe_guard.decode.hotwords import Hotwords
from recipe_guard.decode.lm import ngrams
from recipe_guard.decode.lm.graph import _Histories
from recipe_guard.decode.lm.text import estimate, read_text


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
