import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.decode import transducer_search
from recipe_guard.decode.automaton import TOKEN, Automaton, Fusion
from recipe_guard.decode.ctc_search import (
    K2Topology,
    KaldiTopology,
    choose_topology,
    collapse_to_path,
    guided_ctc_search,
)
from recipe_guard.decode.token_path import TokenPath
from recipe_guard.decode.transducer_search import TransducerSearch
from recipe_guard.models.transducer import Transducer

LIBRARIES = ["kaldi", pytest.param("k2", marks=pytest.mark.k2)]


def topology(library, vocab_size, modified):
    if library == "kaldi":
        return KaldiTopology(vocab_size, modified)
    import k2

    return K2Topology(k2, vocab_size, modified, torch.device("cpu"))


@pytest.mark.parametrize("library", LIBRARIES)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=10),
    st.integers(0, 99),
    st.booleans(),
)
def test_the_modified_topology_finds_the_standard_ones_path(library, runs, seed, with_ties):
    """Runs of few tokens make both doubled tokens (a, blank, a) and held ones (a, a)."""
    labels = torch.tensor([token for token, length in runs for _ in range(length)])
    logits = 2 * torch.nn.functional.one_hot(labels, 4) + torch.randn(len(labels), 4, generator=torch.manual_seed(seed))
    log_probs = (logits.round() if with_ties else logits).log_softmax(1)
    standard, modified = (topology(library, 4, is_modified).best_path(log_probs) for is_modified in (False, True))
    best, second = log_probs.topk(2).values.T
    assert [standard.score, modified.score] == pytest.approx([float(best.sum())] * 2, abs=1e-4)
    if (best - second > 1e-4).all():
        assert modified.labels == standard.labels == log_probs.argmax(1).tolist()


def test_a_held_token_is_one_and_a_doubled_token_is_two():
    path = collapse_to_path([0, 3, 3, 3, 0, 3, 2, 2], [0, -3, -1, -2, 0, -4, -6, -5])
    assert path == TokenPath(tokens=[3, 3, 2], frames=[1, 5, 6], log_probs=[-1, -4, -5])


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_large_vocabulary_decodes(library):
    log_probs = (3 * torch.randn(50, 5000, generator=torch.manual_seed(0))).log_softmax(1)
    assert topology(library, 5000, modified=True).best_path(log_probs).labels == log_probs.argmax(1).tolist()


def test_an_empty_lattice_is_retried_with_a_wider_beam():
    import kaldifst

    # Only token 2 leads to a final state, and it starts 20 behind token 1.
    dead_end = topology("kaldi", 3, modified=False)
    dead_end._graph = kaldifst.compile("0 1 2 1\n0 2 3 2\n1 1 1 0\n2 2 1 0\n2", keep_state_numbering=True)
    path = dead_end.best_path(torch.tensor([[-30.0, 0, -20], [0, -30, -30], [0, -30, -30]]))
    assert (path.labels, path.retries) == ([2, 0, 0], 1)
    with pytest.raises(RecipeError, match="lattice is empty"):
        dead_end.best_path(torch.tensor([[-30.0, 0, -5000], [0, -30, -30], [0, -30, -30]]))


def test_the_topology_follows_the_vocabulary():
    assert [choose_topology("auto", size)[0] for size in (500, 501)] == [False, True]
    assert "25,005,000 arcs" in choose_topology("auto", 5000)[1]
    with pytest.raises(UsageError, match="25,005,000 arcs"):
        choose_topology("standard", 5000)


def random_head(seed, vocab_size):
    torch.manual_seed(seed)
    head = Transducer(8, 8, vocab_size, 2, dropout=0.0).requires_grad_(False)
    head.output.weight.normal_()
    head.output.bias.zero_()
    return head


def timed(paths):
    return [list(zip(path.tokens, path.frames, strict=True)) for path in paths]


def search_of(head):
    return TransducerSearch(head, head.output.out_features, head.output.weight.device)


def frame_by_frame(head, encoded):
    context, emissions = (0, 0), []
    for time, frame in enumerate(head.encoder_projection(encoded)):
        decoded = head.decoder_projection(head.decoder(torch.tensor(context)))
        log_prob, token = head.joiner(frame, decoded).log_softmax(0).max(0)
        emissions.append((int(token), time, float(log_prob)))
        context = (context[1], int(token)) if token else context
    return TokenPath.of_emissions(emissions)


@pytest.mark.parametrize("way", ["all contexts in advance", "contexts as they come", "as on a GPU"])
@pytest.mark.parametrize("seed", range(4))
def test_greedy_and_a_beam_of_one_go_frame_by_frame_and_no_search_depends_on_the_batch(seed, way, monkeypatch):
    if way != "all contexts in advance":
        monkeypatch.setattr(transducer_search, "_MOST_VALUES_IN_ADVANCE", 0)
        monkeypatch.setattr(transducer_search, "_MOST_VALUES_KEPT", 8 * 20)
    if way == "as on a GPU":
        monkeypatch.setattr(transducer_search, "is_on_host", lambda _: False)
    head, encoded, lengths = random_head(seed, 6), torch.randn(4, 300, 8), [17, 1, 300, 9]
    head.output.bias[0] = seed  # from a token at most frames to a token at few
    search, alone = search_of(head), [encoded[row, :length] for row, length in enumerate(lengths)]
    expected = [frame_by_frame(head, frames) for frames in alone]
    assert expected[2].tokens
    guided = search.guided(encoded, lengths, 1, no_guidance(6))
    for found in (search.greedy(encoded, lengths), search.beam(encoded, lengths, 1), guided):
        assert timed(found) == timed(expected)
        assert found[2].log_probs == pytest.approx(expected[2].log_probs, abs=1e-4)
    together = timed(search.beam(encoded, lengths, 4))
    assert timed(search.beam(frames[None], [len(frames)], 4)[0] for frames in alone) == together


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_guided_search_subtracts_what_the_transducer_predicts_without_audio(device):
    head, encoded, context, emissions = random_head(0, 6), torch.randn(40, 8), (0, 0), []
    for time, frame in enumerate(head.encoder_projection(encoded)):
        decoded = head.decoder_projection(head.decoder(torch.tensor(context)))
        log_probs, internal = head.joiner(frame, decoded).log_softmax(0), head.joiner(0 * frame, decoded)[1:]
        token = int((log_probs - torch.cat([torch.tensor([-2.0]), 0.7 * internal.log_softmax(0)])).argmax())
        emissions.append((token, time, float(log_probs[token])))
        context = (context[1], token) if token else context
    expected, fusion = TokenPath.of_emissions(emissions), no_guidance(6)[0]._replace(blank_penalty=-2, ilme_scale=0.7)
    assert expected.tokens != frame_by_frame(head, encoded).tokens
    (found,) = search_of(head.to(device)).guided(encoded[None].to(device), [40], 1, [fusion])
    assert timed([found]) == timed([expected])
    assert found.log_probs == pytest.approx(expected.log_probs, abs=1e-4)


@pytest.mark.cuda
def test_a_gpu_finds_what_a_cpu_finds():
    head, encoded, lengths = random_head(0, 6), torch.randn(4, 60, 8), [17, 1, 60, 9]
    found = []
    for device in ("cpu", "cuda"):
        search, batch = search_of(head.to(device)), (encoded.to(device), lengths)
        found.append(timed(search.greedy(*batch) + search.beam(*batch, 4) + search.guided(*batch, 4, no_guidance(6))))
    assert found[0] == found[1]


def no_guidance(vocab_size):
    """An automaton of one state, which adds nothing."""
    zeros = np.zeros(vocab_size, int)
    return [Fusion(Automaton.of(0, np.zeros(vocab_size, TOKEN), [zeros, range(vocab_size), zeros, zeros], [[0]] * 5))]


def test_a_token_has_the_frame_at_which_it_is_likely_and_not_the_first_at_which_it_entered_the_beam():
    probabilities = torch.tensor([[0.9, 0.1], [0.99, 0.01], [0.99, 0.01], [0.1, 0.9], [0.99, 0.01]])
    (found,) = guided_ctc_search([probabilities.log()], 4, no_guidance(2))
    assert found == TokenPath([1], [3], [pytest.approx(math.log(0.9))])


def test_the_alignments_of_a_ctc_transcript_are_summed():
    """Silence is the likeliest path, at 0.36, but the token has two that end alike, with 0.4 between them."""
    (found,) = guided_ctc_search([torch.tensor([[0.6, 0.4]] * 2).log()], 4, no_guidance(2))
    assert found.tokens == [1]


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_beam_finds_the_likeliest_transcript(seed):
    head, encoded, totals = random_head(seed, 3), torch.randn(1, 4, 8), {}
    for path in itertools.product(range(3), repeat=4):
        tokens, probability = (0, 0), 1.0
        for frame, token in zip(head.encoder_projection(encoded[0]), path, strict=True):
            decoded = head.decoder_projection(head.decoder(torch.tensor(tokens[-2:])))
            probability *= float(head.joiner(frame, decoded).softmax(0)[token])
            tokens += (token,) * (token > 0)
        totals[tokens[2:]] = totals.get(tokens[2:], 0) + probability
    assert search_of(head).beam(encoded, [4], 100)[0].tokens == list(max(totals, key=totals.get))
