"""Language models of a few words, and plain implementations of what they should compute."""

import io
from collections import Counter
from functools import cache

import sentencepiece as spm

from recipe_guard.decode.guided_search import extend, finish
from recipe_guard.decode.lm.language_model import LanguageModel
from recipe_guard.decode.speller import Speller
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
