"""The best path through a CTC head's output: in a topology of k2's or of kaldi-decoder's, or under guidance."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.decode.automaton import Fusion
from recipe_guard.decode.token_path import BLANK, TokenPath

_MOST_TOKENS_FOR_AUTO_STANDARD = 500
_MOST_TOKENS_FOR_STANDARD = 2000
_BEAMS = (8.0, 32.0, 1000.0)


def choose_topology(requested: str, vocab_size: int) -> tuple[bool, str]:
    """Whether to build the modified topology, and why."""
    standard_size = f"{vocab_size:,} tokens give the standard one {vocab_size * (vocab_size + 1):,} arcs"
    if requested == "standard" and vocab_size > _MOST_TOKENS_FOR_STANDARD:
        raise UsageError(
            f"--ctc-topo standard is too large: {standard_size}, and the limit is {_MOST_TOKENS_FOR_STANDARD:,} "
            "tokens. Use --ctc-topo modified, which finds the same best path."
        )
    if requested == "auto" and vocab_size > _MOST_TOKENS_FOR_AUTO_STANDARD:
        return True, f"modified, with {4 * vocab_size - 2:,} arcs, because {standard_size}"
    return requested == "modified", "modified" if requested == "modified" else "standard"


@dataclass(frozen=True)
class BestPath:
    # One for each frame. The output labels are not to be trusted: the modified topology can spell a held
    # token twice at the same score.
    labels: list[int]
    score: float
    retries: int = 0  # with a wider beam, after an empty lattice


class Topology(ABC):
    def best_path(self, log_probs: Tensor) -> BestPath:
        """`log_probs` is (T, vocabulary)."""
        for retries, beam in enumerate(_BEAMS):
            labels, score = self._search(log_probs, beam)
            if len(labels) == len(log_probs):
                return BestPath(labels, score, retries)
        raise RecipeError(f"the lattice is empty even with a beam of {_BEAMS[-1]:g}")

    @abstractmethod
    def _search(self, log_probs: Tensor, beam: float) -> tuple[list[int], float]:
        """No labels if no path reaches a final state."""


class K2Topology(Topology):
    """k2 reads its tensors' version counters, which those made in inference mode lack."""

    @torch.inference_mode(False)
    def __init__(self, k2: Any, vocab_size: int, modified: bool, device: torch.device) -> None:
        self._k2 = k2
        self._graph = k2.ctc_topo(vocab_size - 1, modified=modified, device=device if k2.with_cuda else "cpu")

    @torch.inference_mode(False)
    def _search(self, log_probs: Tensor, beam: float) -> tuple[list[int], float]:
        segment = torch.tensor([[0, 0, len(log_probs)]], dtype=torch.int32)
        dense = self._k2.DenseFsaVec(log_probs.unsqueeze(0).to(self._graph.device, copy=True), segment)
        lattice = self._k2.intersect_dense_pruned(
            self._graph, dense, search_beam=beam, output_beam=beam / 8, min_active_states=1, max_active_states=100
        )
        if lattice.num_arcs == 0:
            return [], float("-inf")
        path = self._k2.shortest_path(lattice, use_double_scores=True)
        return path.labels.tolist()[:-1], float(path.scores.double().sum())


class KaldiTopology(Topology):
    def __init__(self, vocab_size: int, modified: bool) -> None:
        import kaldifst

        # Label 0 is epsilon in OpenFst, so a token's label is one more than its id.
        arcs = _modified_arcs(vocab_size) if modified else _standard_arcs(vocab_size)
        lines = [f"{source} {target} {token + 1} {output}" for source, target, token, output in arcs]
        self._graph = kaldifst.compile(
            "\n".join([*lines, *map(str, range(1 if modified else vocab_size))]), keep_state_numbering=True
        )

    def _search(self, log_probs: Tensor, beam: float) -> tuple[list[int], float]:
        import kaldifst
        from kaldi_decoder import DecodableCtc, FasterDecoder, FasterDecoderOptions

        decoder = FasterDecoder(self._graph, FasterDecoderOptions(beam=beam, max_active=100, min_active=1))
        decoder.decode(DecodableCtc(log_probs.cpu().contiguous().numpy()))
        if not decoder.reached_final():
            return [], float("-inf")
        _, labels, _, cost = kaldifst.get_linear_symbol_sequence(decoder.get_best_path()[1])
        return [label - 1 for label in labels], -(cost.value1 + cost.value2)


def _standard_arcs(vocab_size: int) -> Iterator[tuple[int, int, int, int]]:
    """(source, target, input, output). A state is the last frame's label."""
    for last, token in itertools.product(range(vocab_size), repeat=2):
        yield last, token, token, 0 if token == last else token


def _modified_arcs(vocab_size: int) -> Iterator[tuple[int, int, int, int]]:
    """State 0 is between tokens; any other holds its token."""
    yield 0, 0, BLANK, 0
    for token in range(1, vocab_size):
        yield from ((0, 0, token, token), (0, token, token, token), (token, token, token, 0), (token, 0, token, 0))


def guided_ctc_search(log_probs: Sequence[Tensor], max_active: int, fusions: Sequence[Fusion]) -> list[TokenPath]:
    """`log_probs` is (T, vocabulary) for each utterance."""
    from recipe_guard.decode.guided_search import GuidedSearch, likeliest_of_ctc

    search = GuidedSearch(len(log_probs), 0, max_active, fusions)
    search.advance(likeliest_of_ctc(log_probs, fusions[0].blank_penalty), list(map(len, log_probs)))
    return [collapse_to_path(*path) for path in search.best_paths()]


def log_probs_of(labels: Sequence[int], log_probs: Tensor) -> list[float]:
    """Of each frame's label. `log_probs` is (T, vocabulary)."""
    return log_probs.gather(1, torch.tensor(labels, device=log_probs.device).unsqueeze(1)).flatten().tolist()


def collapse_to_path(labels: Sequence[int], log_probs: Sequence[float]) -> TokenPath:
    """A token that is held has the first of its frames, and the best of their log probabilities."""
    runs = (list(frames) for _, frames in itertools.groupby(range(len(labels)), labels.__getitem__))
    return TokenPath.of_emissions((labels[run[0]], run[0], max(log_probs[run[0] : run[-1] + 1])) for run in runs)
