"""Checking every id of a test set off against the set as the user gave it, before any error rate is printed."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from recipe_guard.common.console import plural, some
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import Json, read_json
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import read_ledger
from recipe_guard.data.references import fingerprint, read_references
from recipe_guard.data.text.scripts import case_of
from recipe_guard.scoring import error_rates
from recipe_guard.scoring.result_files import write_results

log = logging.getLogger(__name__)

_FAILURES_SHOWN = 10


def choose_splits(data: DataDir, requested: Sequence[str]) -> list[str]:
    """By default every test set, or dev if there is none."""
    held_out = [split for split in data.splits() if split != "train"]
    if unknown := [split for split in requested if split not in held_out]:
        raise UsageError(f"{data.root} has no split {unknown[0]} to decode. It has: {', '.join(held_out) or 'none'}.")
    tests = [split for split in held_out if split != "dev"]
    if not requested and not tests:
        log.warning("There is no test set, so " + ("dev is decoded." if held_out else "nothing is decoded."))
    return list(requested) or tests or held_out


@dataclass
class Coverage:
    name: str
    texts: dict[str, str] = field(default_factory=dict)  # of every utterance that is to be scored
    speakers: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # of those that reach the decoder
    why_missing: dict[str, str] = field(default_factory=dict)
    repeated: set[str] = field(default_factory=set)  # ids that more than one cut or result has
    prepared_as: str = ""  # the fingerprint of the prepared references, which a script may go on to change

    @classmethod
    def of_prepared(cls, data: DataDir, split: str) -> "Coverage":
        """What preparation lost counts too."""
        references = read_references(data.prepared(data.references(split))).values()
        texts, speakers = {each.id: each.text for each in references}, {each.id: each.speaker for each in references}
        rows = read_ledger(data.ledger(split))
        lost = {row.id: str(row) for row in rows if row.status == "rejected" and row.id in texts}
        return cls(split, texts, speakers, why_missing=lost, prepared_as=fingerprint(references))

    def lose(self, name: str, reason: str) -> None:
        self.texts.setdefault(name, "")
        self.why_missing.setdefault(name, reason)

    def score(
        self, hypotheses: Mapping[str, str], folder: Path | None, how: Json, hotwords: Sequence[str] = ()
    ) -> Json:
        """Write the results, with `how` they were decoded. What has no hypothesis counts as deleted."""
        found = {name: hypotheses[name] for name in self.texts if name in hypotheses and name not in self.why_missing}
        for name in sorted(self.texts.keys() - found.keys()):
            self.lose(name, "there is no hypothesis for it")
        for name, reason in list(self.why_missing.items())[:_FAILURES_SHOWN]:
            log.warning(f"{self.name}: {name} was not decoded: {reason}")
        _warn_of_other_case(self.name, self.texts.values(), found.values())
        scored = error_rates.align(self.texts, found, self.speakers)
        audio_seconds = round(sum(self.seconds.get(name, 0.0) for name in found), 2)
        result = error_rates.score(scored, hotwords)
        result |= {"why_missing": self.why_missing, "audio_seconds": audio_seconds} | how
        if self.prepared_as:
            result["references"] = self.prepared_as
        if folder:
            _spare_better_result(folder, result)
            write_results(folder, scored, result)
        return result

    def complaints(self, answered: Collection[str], result: Json, allow_missing: bool) -> list[str]:
        """Each is a reason to exit 1."""
        found = []
        if self.repeated:
            found.append(f"{self.name}: more than one utterance has the id {some(sorted(self.repeated))}.")
        if strangers := sorted(set(answered) - self.texts.keys()):
            found.append(
                f"There are results for {plural(len(strangers), 'id')} that {self.name} lacks: {some(strangers)}."
            )
        if result["missing"] and not allow_missing:
            found.append(
                f"{self.name}: only {result['decoded']} of {result['expected']} were decoded. The rest count as "
                "deletions. Pass --allow-missing true to accept that."
            )
        return found


def _warn_of_other_case(name: str, references: Collection[str], hypotheses: Collection[str]) -> None:
    wanted, found = case_of(references), case_of(hypotheses)
    if wanted and found and wanted != found:
        log.warning(
            f"{name}: the references are in {wanted} case, and the hypotheses in {found} case. "
            "A word in the wrong case counts as an error."
        )


def _spare_better_result(folder: Path, result: Json) -> None:
    """A decoding that fails must not destroy one that worked."""
    with suppress(OSError, RecipeError, KeyError):  # there is none, or it is damaged
        earlier = read_json(folder / "score.json")
        if result["missing"] and len(earlier["missing"]) < len(result["missing"]):
            (folder / "earlier").mkdir(exist_ok=True)
            for path in [*folder.glob("*.txt"), folder / "score.json"]:
                path.replace(folder / "earlier" / path.name)
            log.warning(f"The result before this one missed fewer utterances. It is kept in {folder / 'earlier'}.")
