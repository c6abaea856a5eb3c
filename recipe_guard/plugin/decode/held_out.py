"""The test sets that a decoding script reads, as they were before it filtered or transformed them."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lhotse import CutSet

from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import read_ledger
from recipe_guard.data.references import fingerprint, read_references
from recipe_guard.plugin.script.manifests import Manifest, source_of


@dataclass
class HeldOut:
    name: str
    is_own: bool = False  # the user's, in the place of one of the script's
    texts: dict[str, str] = field(default_factory=dict)  # of every utterance that is to be scored
    speakers: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # of those that reach the script
    why_missing: dict[str, str] = field(default_factory=dict)
    repeated: set[str] = field(default_factory=set)  # ids that more than one cut has
    prepared_as: str = ""  # the fingerprint of prepare.sh's references, which the script may go on to change

    def expect(self, cut: Any) -> None:
        supervision = cut.supervisions[0]
        self.texts[cut.id], self.speakers[cut.id] = supervision.text, supervision.speaker or cut.id
        self.seconds[cut.id] = cut.duration

    def lose(self, name: str, reason: str, text: str = "") -> None:
        self.texts.setdefault(name, text)
        self.why_missing.setdefault(name, reason)


class HeldOutSets:
    def __init__(self, own_paths: Iterable[Path]) -> None:
        self._own_paths = set(own_paths)
        self._known: list[HeldOut] = []
        self._just_read: list[HeldOut] = []

    def read(self, name: str, cuts: CutSet) -> CutSet:
        path = getattr(cuts.data, "path", None)
        is_own = path in self._own_paths
        held_out = _of_own_manifest(Path(str(path))) if is_own else HeldOut(name.replace("_", "-").replace("/", "-"))
        self._known.append(held_out)
        usable = CutSet(Manifest(cuts, lambda each: self._usable(each, held_out)))
        return usable if cuts.is_lazy else usable.to_eager()

    def behind(self, cuts: Iterable[Any]) -> HeldOut | None:
        """The set that these cuts were drawn from. None for the empty second set that own data leaves."""
        self._just_read.clear()
        cuts = list(cuts)
        ids = {cut.id for cut in cuts}
        sources = self._just_read[:] or [known for known in self._known if not ids.isdisjoint(known.texts)]
        if not sources and not cuts:
            return None
        names = "+".join(dict.fromkeys(source.name for source in sources)) or f"set-{len(self._known)}"
        held_out = HeldOut(names, is_own=any(source.is_own for source in sources))
        held_out.prepared_as = sources[0].prepared_as if sources and sources[0].name == names else ""
        for source in sources:
            if not cuts or not ids.isdisjoint(source.texts):  # or else the script has made other cuts of it
                held_out.texts |= source.texts
                held_out.speakers |= source.speakers
                held_out.why_missing |= source.why_missing
                held_out.repeated |= source.repeated
        for name in held_out.texts.keys() - ids:
            held_out.lose(name, "the script left it out")
        for cut in cuts:
            held_out.expect(cut)
        if not sources:
            self._known.append(held_out)
        return held_out

    def _usable(self, cuts: Iterable[Any], held_out: HeldOut) -> Iterator[Any]:
        self._just_read.append(held_out)
        seen = set()
        for cut in itertools.chain.from_iterable(map(_one_for_each_supervision, cuts)):
            if cut.id in seen:
                held_out.repeated.add(cut.id)
            elif not cut.supervisions or not isinstance(cut.supervisions[0].text, str):
                held_out.lose(cut.id, f"it has no transcript ({source_of(cut) or held_out.name})")
            else:
                held_out.expect(cut)
                yield cut
            seen.add(cut.id)


def _one_for_each_supervision(cut: Any) -> Iterable[Any]:
    return cut.trim_to_supervisions(keep_overlapping=False) if len(cut.supervisions) > 1 else [cut]


def _of_own_manifest(path: Path) -> HeldOut:
    """If prepare.sh wrote it, what was lost on the way to it counts too."""
    name = path.name.partition(".jsonl")[0].removeprefix("cuts_")
    held_out, data = HeldOut(name, is_own=True), DataDir(path.parent.parent)
    if path == data.cuts(name) and data.references(name).exists() and data.ledger(name).exists():
        references = read_references(data.references(name)).values()
        held_out.texts = {reference.id: reference.text for reference in references}
        held_out.speakers = {reference.id: reference.speaker for reference in references}
        held_out.prepared_as = fingerprint(references)
        rows = read_ledger(data.ledger(name))
        held_out.why_missing = {r.id: str(r) for r in rows if r.status == "rejected" and r.id in held_out.texts}
    return held_out
