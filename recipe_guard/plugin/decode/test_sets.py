"""The test sets that a decoding script reads, as they were before it filtered or transformed them."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lhotse import CutSet

from recipe_guard.data.layout import DataDir
from recipe_guard.plugin.script.manifests import Manifest, source_of
from recipe_guard.scoring.coverage import Coverage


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
    return Coverage.of_prepared(data, name) if is_prepared else Coverage(name)
