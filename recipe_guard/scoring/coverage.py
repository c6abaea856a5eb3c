"""Checking every id of a test set off against the set as the user gave it, before any error rate is printed."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from recipe_guard.common.console import plural, some
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import Json
from recipe_guard.common.outputs import OutputFolder
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import printable, read_ledger
from recipe_guard.data.references import fingerprint, read_references
from recipe_guard.data.text.lines import Entry, has_undecoded_bytes, read_entries, read_filled_lines
from recipe_guard.data.text.markup import Choices, optional_notes, parse_choices, plain_text
from recipe_guard.data.text.normalize import fold_case, is_turkish, normalize
from recipe_guard.data.text.scripts import case_of
from recipe_guard.scoring import error_rates
from recipe_guard.scoring.alignment import NOTABLE_SHARE_OF_ERRORS, Scored, align
from recipe_guard.scoring.result_files import write_results

log = logging.getLogger(__name__)

_FAILURES_SHOWN = 10

_TRN_ID = re.compile(r"\(([^()\s]+)(?: -?[0-9]+)?\)$")  # Sphinx adds the path's score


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
    choices: dict[str, Choices] = field(default_factory=dict)  # of the references that accept several wordings
    leaks: list[str] = field(default_factory=list)  # how this set shaped the model, the language model or their tuning

    @classmethod
    def of_prepared(cls, data: DataDir, split: str) -> "Coverage":
        """What preparation lost counts too."""
        references = read_references(data.prepared(data.references(split))).values()
        texts, speakers = {each.id: each.text for each in references}, {each.id: each.speaker for each in references}
        rows = read_ledger(data.ledger(split))
        lost = {row.id: str(row) for row in rows if row.status == "rejected" and row.id in texts}
        choices = {each.id: each.choices for each in references if each.choices}
        return cls(split, texts, speakers, why_missing=lost, prepared_as=fingerprint(references), choices=choices)

    def lose(self, name: str, reason: str) -> None:
        self.texts.setdefault(name, "")
        self.why_missing.setdefault(name, reason)

    def normalize(self, hypotheses: Mapping[str, str], case: str) -> dict[str, str]:
        """As --normalize-text does. The references change in place, and the hypotheses are returned."""
        plain = partial(normalize, case=case, turkish=is_turkish([*self.texts.values(), *hypotheses.values()]))
        self.choices = {name: tuple(tuple(map(plain, each)) for each in own) for name, own in self.choices.items()}
        self.texts = {name: plain(text) for name, text in self.texts.items()}
        self.texts |= {name: plain_text(own) for name, own in self.choices.items()}
        return {name: plain(text) for name, text in hypotheses.items()}

    def score(
        self, hypotheses: Mapping[str, str], folder: Path | OutputFolder | None, how: Json, hotwords: Sequence[str] = ()
    ) -> Json:
        """Write the results, with `how` they were decoded. What has no hypothesis counts as deleted.

        A plain path is a folder of an experiment, where a file that the user has edited is set aside.
        """
        found = {name: hypotheses[name] for name in self.texts if name in hypotheses and name not in self.why_missing}
        for name in sorted(self.texts.keys() - found.keys()):
            self.lose(name, "there is no hypothesis for it")
        for name, reason in list(self.why_missing.items())[:_FAILURES_SHOWN]:
            log.warning(f"{self.name}: {name} was not decoded: {reason}")
        # An icefall recipe may have rewritten a reference, which then stands as it is.
        choices = {name: own for name, own in self.choices.items() if _says(own, self.texts.get(name, ""))}
        scored = align(self.texts, self._in_the_references_case(found), self.speakers, choices=choices)
        self._warn_of_form(scored)
        audio_seconds = round(sum(self.seconds.get(name, 0.0) for name in found), 2)
        result = error_rates.score(scored, hotwords)
        result |= {"leaks": list(self.leaks), "why_missing": self.why_missing, "audio_seconds": audio_seconds} | how
        if self.prepared_as:
            result["references"] = self.prepared_as
        if choices:
            result["choices"] = choices
        if folder:
            write_results(OutputFolder(folder, set_aside=True) if isinstance(folder, Path) else folder, scored, result)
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

    def _in_the_references_case(self, hypotheses: dict[str, str]) -> dict[str, str]:
        """References that are all in one case do not test the case. Mixed ones do."""
        wanted, found = case_of(self.texts.values()), case_of(hypotheses.values())
        if not wanted or not found or wanted in (found, "mixed"):
            return hypotheses
        log.warning(
            f"{self.name}: the references are in {wanted} case, and the hypotheses in {found} case. They are scored in "
            f"{wanted} case."
        )
        turkish = is_turkish([*self.texts.values(), *hypotheses.values()])
        return {name: fold_case(text, wanted, turkish) for name, text in hypotheses.items()}

    def _warn_of_form(self, scored: Sequence[Scored]) -> None:
        wrong, remedy = [each for each in scored if each.errors], "--normalize-text true takes such errors out."
        errors, of_form = sum(each.errors for each in wrong), sum(each.errors_of_form for each in wrong)
        if wrong and all(" ".join(each.ref).upper() == " ".join(each.hyp).upper() for each in wrong):
            log.warning(f"{self.name}: the hypotheses differ from the references only in case. {remedy}")
        elif of_form and of_form >= NOTABLE_SHARE_OF_ERRORS * errors:
            log.warning(f"{self.name}: case or punctuation makes {of_form:,} of {plural(errors, 'error')}. {remedy}")


def _says(choices: Choices, text: str) -> bool:
    return "".join(plain_text(choices).split()) == "".join(text.split())


def read_reference_file(path: Path) -> Coverage:
    """Only in trn do parentheses and braces mark optional words and alternatives."""
    trn = _trn_entries(path)
    coverage = Coverage(str(path), _by_id(trn or list(read_entries(path))))
    if not coverage.texts:
        raise RecipeError(f"{path} has no transcripts.")
    for name, text in coverage.texts.items():
        if choices := parse_choices(text) if trn else optional_notes(text):
            coverage.texts[name], coverage.choices[name] = plain_text(choices), choices
    return coverage


def read_transcripts(path: Path) -> dict[str, str]:
    return _by_id(_trn_entries(path) or list(read_entries(path)))


def _trn_entries(path: Path) -> list[Entry]:
    """Empty for a file of Kaldi's, although some of its lines may end in a note such as `(laughs)`."""
    lines = {f"{printable(str(path))}:{n}": line for n, line in read_filled_lines(path) if not line.startswith(";;")}
    matches = {source: match for source, line in lines.items() if (match := _TRN_ID.search(line))}
    ids, first_words = {match[1] for match in matches.values()}, {line.split()[0] for line in lines.values()}
    could_be_kaldi = len(first_words) == len(lines) > len(ids) and len(ids) <= 0.9 * len(lines)
    if path.suffix != ".trn" and (could_be_kaldi or 2 * len(matches) < len(lines)):
        return []
    if source := next((source for source in lines if source not in matches), None):
        raise RecipeError(
            f"{source}: the line does not end with its id in brackets, as each line of sclite's trn must."
        )
    return [Entry(printable(m[1]), m.string[: m.start()].strip(), source) for source, m in matches.items()]


def _by_id(entries: list[Entry]) -> dict[str, str]:
    firsts: dict[str, Entry] = {}
    for entry in entries:
        if (first := firsts.setdefault(entry.key, entry)) is not entry:
            raise RecipeError(f"{entry.source}: the id {entry.key} is repeated from {first.source}. Remove one line.")
        if has_undecoded_bytes(entry.value):
            raise RecipeError(f"{entry.source}: the text of {entry.key} is not UTF-8. Convert the file with iconv.")
    return {key: entry.value for key, entry in firsts.items()}
