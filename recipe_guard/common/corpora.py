"""The corpora of a train that has several, and which one an utterance is of."""

from collections.abc import Mapping

Corpora = Mapping[str, float | None]  # each name, with its weight or None. Empty if train is one corpus


def id_prefix(corpus: str) -> str:
    """What makes an id unique among several corpora. A lone corpus has no name, and keeps its ids."""
    return corpus and f"{corpus}/"


def corpus_of(cut_id: str, corpora: Mapping[str, object]) -> str:
    name = cut_id.partition("/")[0]
    return name if name in corpora else ""


def own_id(cut_id: str, corpora: Corpora) -> str:
    """As its source has it."""
    return cut_id.removeprefix(id_prefix(corpus_of(cut_id, corpora)))


def label_of(split: str, corpus: str) -> str:
    """For messages."""
    return f"{split} ({corpus})" if corpus else split


def shares_of(corpora: Corpora) -> dict[str, float]:
    """Of the utterances of an epoch. Empty without weights."""
    weights = {name: weight for name, weight in corpora.items() if weight}
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}
