"""Error rates over a whole test set. What was not decoded counts as deleted."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import kaldialign

from recipe_guard.common.console import some
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json
from recipe_guard.data.text.kaldi_table import Entry, has_undecoded_bytes, read_entries

_BOOTSTRAP_SAMPLES = 2000
NO_WORD = ""  # in an alignment; unlike "*", no transcript can hold it


@dataclass(frozen=True)
class Scored:
    id: str
    speaker: str
    ref: list[str]
    hyp: list[str]
    alignment: list[tuple[str, str]]
    is_missing: bool


def align(references: Mapping[str, str], hypotheses: Mapping[str, str], speakers: Mapping[str, str]) -> list[Scored]:
    scored = []
    for name in sorted(references):
        ref, hyp = references[name].split(), hypotheses.get(name, "").split()
        pairs = kaldialign.align(ref, hyp, NO_WORD)
        scored.append(Scored(name, speakers.get(name, name), ref, hyp, pairs, name not in hypotheses))
    return scored


def count_errors(scored: Iterable[Scored]) -> Json:
    kinds = Counter(
        "insertions" if ref == NO_WORD else "deletions" if hyp == NO_WORD else "substitutions" if ref != hyp else ""
        for utterance in scored
        for ref, hyp in utterance.alignment
    )
    counts = {kind: kinds[kind] for kind in ("insertions", "deletions", "substitutions")}
    errors, words = sum(counts.values()), kinds.total() - kinds["insertions"]
    return {"wer": _percent(errors, words), "errors": errors, "ref_words": words, **counts}


def score(scored: list[Scored]) -> Json:
    missing = [utterance.id for utterance in scored if utterance.is_missing]
    totals = count_errors(scored)
    # As in icefall, spaces are not characters.
    characters = [kaldialign.edit_distance("".join(u.ref), "".join(u.hyp)) for u in scored if u.ref and u.hyp]
    unmatched = sum(len("".join(u.ref + u.hyp)) for u in scored if not (u.ref and u.hyp))
    ref_characters = sum(len("".join(utterance.ref)) for utterance in scored)
    by_speaker = defaultdict(list)
    for utterance in scored:
        by_speaker[utterance.speaker].append(utterance)
    return totals | {
        "expected": len(scored),
        "decoded": len(scored) - len(missing),
        "missing": missing,
        "wer_ci95": _interval(scored, totals["wer"]),
        "cer": _percent(sum(result["total"] for result in characters) + unmatched, ref_characters),
        "ref_characters": ref_characters,
        "speakers": {speaker: count_errors(own) for speaker, own in sorted(by_speaker.items())},
    }


def _percent(errors: int, total: int) -> float:
    return round(100 * errors / max(total, 1), 4)


def _interval(scored: list[Scored], wer: float) -> list[float] | None:
    """By resampling utterances (Bisani and Ney, 2004). None if there are too few words to say."""
    refs, hyps = [utterance.ref for utterance in scored], [utterance.hyp for utterance in scored]
    half_width = 100 * kaldialign.bootstrap_wer_ci(refs, hyps, replications=_BOOTSTRAP_SAMPLES)["ci95"]
    if len(scored) < 2 or not math.isfinite(half_width):
        return None
    return [round(max(wer - half_width, 0.0), 2), round(wer + half_width, 2)]


def headline(result: Json) -> str:
    interval = " (95%: {:.2f} to {:.2f})".format(*result["wer_ci95"]) if result["wer_ci95"] else ""
    line = (
        f"%WER {result['wer']:.2f} [ {result['errors']} / {result['ref_words']}, {result['insertions']} ins, "
        f"{result['deletions']} del, {result['substitutions']} sub ]{interval}, %CER {result['cer']:.2f}, "
        f"scored {result['decoded']} of {result['expected']} utterances"
    )
    return f"{line}; MISSING, and counted as deletions: {some(result['missing'])}" if result["missing"] else line


def read_transcripts(path: Path) -> dict[str, str]:
    entries: dict[str, Entry] = {}
    for entry in read_entries(path):
        if entry.key in entries:
            first = entries[entry.key].source
            raise RecipeError(f"{entry.source}: the id {entry.key} is repeated from {first}. Remove one of the lines.")
        if has_undecoded_bytes(entry.value):
            raise RecipeError(f"{entry.source}: the text of {entry.key} is not UTF-8. Convert the file with iconv.")
        entries[entry.key] = entry
    return {key: entry.value for key, entry in entries.items()}
