"""The results of a decoding script, in the several shapes that they have, on their way to our score."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from recipe_guard.common.files import Json
from recipe_guard.scoring import error_rates
from recipe_guard.scoring.coverage import Coverage

Texts = dict[str, str]  # by id
Row = Sequence[Any]  # (id, reference, hypothesis, ...), or in old scripts (reference, hypothesis)


class ScriptResults:
    def __init__(self, post_processing: Callable[[list[Row]], list[Row]] | None, allow_missing: bool) -> None:
        self._post_processing, self._allow_missing = post_processing, allow_missing
        self.complaints: list[str] = []  # each is a reason to exit 1

    def score(
        self, coverage: Coverage, results: Any, order: Sequence[str], params: Mapping[str, Any], seconds: float
    ) -> None:
        """`results` is a list of rows, or one for each setting of the search. `order` is that of the batches' ids."""
        method = str(params.get("decoding_method") or params.get("method") or "search")
        by_setting = results if isinstance(results, dict) and results else {method: results or []}
        how = {"wider_beam": [], "checkpoints": _checkpoints(params), "decode_seconds": round(seconds, 3)}
        for setting, rows in by_setting.items():
            name = method if len(by_setting) == 1 else f"{method}-{setting}"
            self._score(coverage, rows, order, Path(params["exp_dir"], "decode", coverage.name, name), how)

    def _score(self, coverage: Coverage, rows: list[Row], order: Sequence[str], folder: Path, how: Json) -> None:
        named = _named(rows, order)
        counts = Counter(name for name, _, _ in named)
        coverage.repeated |= {name for name, count in counts.items() if count > 1}
        references = coverage.texts | {name: ref for name, ref, _ in named if name in coverage.texts}
        texts, hypotheses = self._as_the_recipe_scores(references, {name: hyp for name, _, hyp in named})
        result = replace(coverage, texts=texts).score(hypotheses, folder, how)
        click.echo(f"{coverage.name}, {folder.name}: {error_rates.headline(result)}")
        self.complaints += coverage.complaints(counts, result, self._allow_missing)
        if (width := len(rows[0]) if rows else 3) <= 3:  # so that the script's own WER covers the whole set too
            rows += [(name, references[name].split(), [])[-width:] for name in result["missing"] if name not in counts]

    def _as_the_recipe_scores(self, references: Texts, hypotheses: Texts) -> tuple[Texts, Texts]:
        """GigaSpeech's recipes, for one, take fillers and punctuation out of both."""
        if not self._post_processing:
            return references, hypotheses
        rows: list[Row] = [(name, text.split(), hypotheses.get(name, "").split()) for name, text in references.items()]
        processed = _named(self._post_processing(rows), order=())
        return (
            references | {name: ref for name, ref, _ in processed},
            hypotheses | {name: hyp for name, _, hyp in processed if name in hypotheses},
        )


def _named(rows: list[Row], order: Sequence[str]) -> list[tuple[str, str, str]]:
    if len(order) == len(rows):
        rows = [(name, *row) if len(row) == 2 else row for name, row in zip(order, rows, strict=True)]
    return [(row[0], _text(row[1]), _text(row[2])) for row in rows if len(row) > 2]


def _text(words: str | Sequence[Any]) -> str:
    return words if isinstance(words, str) else " ".join(map(str, words))


def _checkpoints(params: Mapping[str, Any]) -> list[str]:
    step, last, count = (params.get(name) for name in ("iter", "epoch", "avg"))
    if step or last is None:
        return [f"checkpoint-{step}.pt" if step else "the script's own model"]
    return [f"epoch-{epoch}.pt" for epoch in range(max(last - (count or 1) + 1, 0), last + 1)]
