"""An n-gram model of words as an automaton over tokens: Kaldi's LG, with exact back-off and an open vocabulary.

A state is a history with the tokens of the next word so far. A history has states only for the words that were seen
after it. Any other word backs off where it leaves them, to the same tokens after a shorter history, and in the end
to one state for unknown words. Each word's probability is paid as early as its tokens allow.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from recipe_guard.decode.automaton import Automaton
from recipe_guard.decode.lm.ngrams import (
    SENTENCE_END,
    SENTENCE_START,
    UNKNOWN,
    Floats,
    Integers,
    Ngrams,
    find,
    require_memory,
)
from recipe_guard.decode.speller import Speller, Spelling

_UNKNOWN_DISCOUNT = 0.01  # what looks like an unknown word is far more often the acoustic model's misspelling
_LEAST_UNKNOWN_SHARE = 1e-3  # an ARPA file has the probability of one unknown word, or none, and not that of them all
_BYTES_PER_STATE = 200  # at the peak of building


class _SpellingTree:
    """A node for each beginning of a word. Node 0 is the empty one."""

    def __init__(self, spellings: Sequence[Spelling], vocab_size: int) -> None:
        prefixes = sorted({(), *(word[:length] for word in spellings for length in range(1, len(word) + 1))})
        nodes = {prefix: node for node, prefix in enumerate(prefixes)}
        self.size = len(nodes)
        self.of_word = np.array([nodes[word] for word in spellings])
        self.parents = np.array([nodes[prefix[:-1]] for prefix in prefixes])
        self.depths = np.array([len(prefix) for prefix in prefixes])
        self.tokens = np.array([prefix[-1] if prefix else 0 for prefix in prefixes])
        # An unknown word is taken to have tokens as often as the known ones have them.
        counts = 1 + np.bincount([token for word in spellings for token in word], minlength=vocab_size)
        self.token_log_probs = np.log(counts / counts.sum())
        self.log_probs = np.array([self.token_log_probs[list(prefix)].sum() for prefix in prefixes])


class _Histories:
    """The n-grams as what comes before a word. All but the longest are histories."""

    def __init__(self, ngrams: Ngrams) -> None:
        self.count, self._ngrams, size = ngrams.ends[-2], ngrams, len(ngrams.spellings)
        self.of_ngram, self.words = np.divmod(ngrams.keys, size)
        self.shorter = np.zeros_like(ngrams.keys)  # the longest ending of each n-gram that the model has too
        for rows in itertools.starmap(slice, itertools.pairwise(ngrams.ends[1:])):
            self.shorter[rows] = self.look_up(ngrams.keys, size, self.shorter[self.of_ngram[rows]], self.words[rows])[0]
        self.after_ngram = np.concatenate([np.arange(self.count), self.shorter[self.count :]])

    def look_up(self, keys: Integers, width: int, histories: Integers, labels: Integers) -> tuple[Integers, Floats]:
        """Back off until `keys` has history * width + label. Its places there, and the weights of the way."""
        places, weights, histories = np.zeros_like(labels), np.zeros(len(labels)), histories.copy()
        rest = np.arange(len(labels))
        while len(rest):
            places[rest] = find(keys, histories[rest] * width + labels[rest])
            rest = rest[places[rest] < 0]
            weights[rest] += self._ngrams.backoff_weights[histories[rest]]
            histories[rest] = self.shorter[histories[rest]]
        return places, weights

    def sentence_end_log_probs(self) -> Floats:
        ngrams, ends = self._ngrams, np.full(self.count, SENTENCE_END)
        rows, weights = self.look_up(ngrams.keys, len(ngrams.spellings), np.arange(self.count), ends)
        return weights + ngrams.log_probs[rows]


def build_graph(ngrams: Ngrams, speller: Speller) -> Automaton:
    vocab_size = len(speller.tokenizer)
    tree, histories = _SpellingTree(ngrams.spellings, vocab_size), _Histories(ngrams)
    rows = np.flatnonzero(tree.of_word[histories.words])  # the n-grams that end in a word with a spelling
    word_ends = histories.of_ngram[rows] * tree.size + tree.of_word[histories.words[rows]]
    most = histories.count + int(tree.depths[word_ends % tree.size].sum())
    require_memory(most * _BYTES_PER_STATE, f"A graph of {len(ngrams.keys) - 1:,} n-grams, with up to {most:,} states,")

    keys, masses = _states(tree, histories.count, word_ends, np.exp(ngrams.log_probs[rows]))
    (history, node), unknown = np.divmod(keys, tree.size), len(keys)
    roots, inner = np.flatnonzero(node == 0), np.flatnonzero(node)
    backoffs, backoff_weights = _backoffs(ngrams, tree, histories, keys)

    after_word, end_weights = np.full(unknown + 1, -1), np.zeros(unknown + 1)
    after_word[roots], after_word[unknown] = roots, roots[histories.after_ngram[1 + UNKNOWN]]
    after_word[at := find(keys, word_ends)] = roots[histories.after_ngram[rows]]
    end_weights[at] = ngrams.log_probs[rows]
    paid = np.zeros(unknown + 1)  # on reaching each state: about the log probability of the words that go through it
    for own in np.split(inner, np.searchsorted(history[inner], ngrams.ends[:-2])):  # by the length of the history
        paid[own] = np.logaddexp(np.log(masses[own]), backoff_weights[own] + paid[backoffs[own]])
        no_word = own[after_word[own] < 0]
        after_word[no_word] = after_word[backoffs[no_word]]
        end_weights[no_word] = backoff_weights[no_word] + end_weights[backoffs[no_word]]
    final_weights = np.zeros(unknown + 1, np.float32)
    final_weights[roots] = histories.sentence_end_log_probs()

    sources = find(keys, history[inner] * tree.size + tree.parents[node[inner]])
    of_known_words = sources, tree.tokens[node[inner]], inner, paid[inner] - paid[sources]
    loops = np.full(vocab_size, unknown), np.arange(vocab_size), np.full(vocab_size, unknown), tree.token_log_probs
    arcs = list(map(np.append, of_known_words, loops))
    states = backoffs, backoff_weights + paid[backoffs] - paid, after_word, end_weights - paid, final_weights
    start = int(roots[histories.after_ngram[1 + SENTENCE_START]])
    return Automaton.of(start, speller.tokens, arcs, states, ngrams.joins_tokens)


def _states(tree: _SpellingTree, histories: int, word_ends: Integers, probabilities: Floats) -> tuple[Integers, Floats]:
    """Each as history * nodes + node, rising, with the probability of the n-grams that go through it."""
    depths, keys, masses = tree.depths[word_ends % tree.size], word_ends[:0], probabilities[:0]
    levels = [(np.arange(histories) * tree.size, np.ones(histories))]
    for depth in range(depths.max(), 0, -1):
        parents = keys - keys % tree.size + tree.parents[keys % tree.size]
        keys, which = np.unique(np.append(parents, word_ends[depths == depth]), return_inverse=True)
        masses = np.bincount(which, np.append(masses, probabilities[depths == depth])).astype(float, copy=False)
        levels.append((keys, masses))
    keys, masses = map(np.concatenate, zip(*levels, strict=True))
    order = np.argsort(keys, kind="stable")  # which merges the levels, each sorted already
    return keys[order], masses[order]


def _backoffs(ngrams: Ngrams, tree: _SpellingTree, histories: _Histories, keys: Integers) -> tuple[Integers, Floats]:
    """The first states are the whole tree, after the empty history. They back off to the last, of unknown words."""
    history, node = np.divmod(keys[tree.size :], tree.size)
    targets, weights = histories.look_up(keys, tree.size, histories.shorter[history], node)
    unknown_share = np.exp(ngrams.log_probs[1 + UNKNOWN]) * _UNKNOWN_DISCOUNT
    to_unknown = np.log(max(unknown_share, _LEAST_UNKNOWN_SHARE)) + tree.log_probs
    return (
        np.concatenate([np.full(tree.size, len(keys)), targets, [len(keys)]]),
        np.concatenate([to_unknown, weights + ngrams.backoff_weights[history], [0.0]]),
    )
