"""The test sets that a decoding script reads, before it filters or transforms them, and its results for them."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from lhotse import CutSet

from recipe_guard.common.files import Json
from recipe_guard.data.layout import DataDir
from recipe_guard.data.sources.utterance import refuse_models_label
from recipe_guard.decode.test_sets import leaks_of
from recipe_guard.plugin.script.manifests import Manifest, source_of
from recipe_guard.scoring import error_rates
from recipe_guard.scoring.coverage import Coverage

Texts = dict[str, str]  # by id
Row = Sequence[Any]  # (id, reference, hypothesis, ...), or in old scripts (reference, hypothesis)


class ScriptTestSets:
    def __init__(self, own_paths: Iterable[Path]) -> None:
        self._own_paths = set(own_paths)
        self.own_names = {_name_of(path) for path in self._own_paths}  # the user's sets, in the place of the script's
        self._known: list[Coverage] = []
        self._just_read: list[Coverage] = []

    def read(self, name: str, cuts: CutSet) -> CutSet:
        path = getattr(cuts.data, "path", None)
        is_own = path in self._own_paths
        coverage = _of_own_manifest(Path(str(path))) if is_own else Coverage(name.replace("_", "-").replace("/", "-"))
        self._known.append(coverage)
        usable = CutSet(Manifest(cuts, lambda each: self._usable(each, coverage)))
        return usable if cuts.is_lazy else usable.to_eager()

    def behind(self, cuts: Iterable[Any]) -> Coverage | None:
        """The set that these cuts were drawn from. None for the empty second set that own data leaves."""
        self._just_read.clear()
        cuts = list(cuts)
        ids = {cut.id for cut in cuts}
        sources = self._just_read[:] or [known for known in self._known if not ids.isdisjoint(known.texts)]
        if not sources and not cuts:
            return None
        names = "+".join(dict.fromkeys(source.name for source in sources)) or f"set-{len(self._known)}"
        coverage = Coverage(names)
        if len({source.name for source in sources}) == 1:
            coverage.prepared_as = sources[0].prepared_as
        for source in sources:
            if not cuts or not ids.isdisjoint(source.texts):  # or else the script has made other cuts of it
                coverage.texts |= source.texts
                coverage.speakers |= source.speakers
                coverage.why_missing |= source.why_missing
                coverage.repeated |= source.repeated
                coverage.choices |= source.choices
                coverage.leaks += [leak for leak in source.leaks if leak not in coverage.leaks]
        for name in coverage.texts.keys() - ids:
            coverage.lose(name, "the script left it out")
        for cut in cuts:
            _expect(coverage, cut)
        if not sources:
            self._known.append(coverage)
        return coverage

    def _usable(self, cuts: Iterable[Any], coverage: Coverage) -> Iterator[Any]:
        self._just_read.append(coverage)
        seen = set()
        for cut in itertools.chain.from_iterable(map(_one_for_each_supervision, cuts)):
            refuse_models_label(str(cut.id), source_of(cut) or coverage.name)
            if cut.id in seen:
                coverage.repeated.add(cut.id)
            elif not cut.supervisions or not isinstance(cut.supervisions[0].text, str):
                coverage.lose(cut.id, f"it has no transcript ({source_of(cut) or coverage.name})")
            else:
                _expect(coverage, cut)
                yield cut
            seen.add(cut.id)


def _one_for_each_supervision(cut: Any) -> Iterable[Any]:
    return cut.trim_to_supervisions(keep_overlapping=False) if len(cut.supervisions) > 1 else [cut]


def _expect(coverage: Coverage, cut: Any) -> None:
    supervision = cut.supervisions[0]
    coverage.texts[cut.id], coverage.speakers[cut.id] = supervision.text, supervision.speaker or cut.id
    coverage.seconds[cut.id] = cut.duration


def _name_of(manifest: Path) -> str:
    return manifest.name.partition(".jsonl")[0].removeprefix("cuts_")


def _of_own_manifest(path: Path) -> Coverage:
    name, data = _name_of(path), DataDir(path.parent.parent)
    is_prepared = path == data.cuts(name) and data.references(name).exists() and data.ledger(name).exists()
    if not is_prepared:
        return Coverage(name)
    return replace(Coverage.of_prepared(data, name), leaks=leaks_of(data, name, data))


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
