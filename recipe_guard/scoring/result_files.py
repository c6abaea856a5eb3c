"""A decoding's files, in the layouts that icefall's and Kaldi's users already search through."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from recipe_guard.common.files import Json, write_json, write_lines
from recipe_guard.scoring.alignment import NO_WORD, Scored
from recipe_guard.scoring.error_rates import ErrorRate


def write_results(folder: Path, scored: list[Scored], result: Json) -> None:
    write_lines(folder / "hyp.txt", (" ".join([u.id, *u.hyp]) for u in scored if not u.is_missing))
    write_lines(folder / "recogs.txt", (f"{u.id}:\tref={u.ref}\n{u.id}:\thyp={u.hyp}" for u in scored))
    write_lines(folder / "errs.txt", _error_report(scored, result))
    write_json(folder / "score.json", result)  # last: it marks the folder as finished


def _error_report(scored: list[Scored], result: Json) -> Iterator[str]:
    pairs = Counter(pair for utterance in scored for pair in utterance.alignment)
    wrong = [(count, ref, hyp) for (ref, hyp), count in pairs.most_common() if ref != hyp]
    sections = {
        "PER-UTT DETAILS: corr or (ref->hyp)  ": (f"{u.id}:\t{mark_errors(u.alignment)}" for u in scored),
        "SUBSTITUTIONS: count ref -> hyp": (f"{n}   {ref} -> {hyp}" for n, ref, hyp in wrong if ref and hyp),
        "DELETIONS: count ref": (f"{n}   {ref}" for n, ref, hyp in wrong if hyp == NO_WORD),
        "INSERTIONS: count hyp": (f"{n}   {hyp}" for n, ref, hyp in wrong if ref == NO_WORD),
        "PER-WORD STATS: word  corr tot_errs count_in_ref count_in_hyp": _word_statistics(pairs),
    }
    rate = ErrorRate.of(result)
    total, insertions, deletions, substitutions = rate.counts
    yield f"%{rate.name} = {rate.percent:.2f}"
    yield (
        f"Errors: {insertions} insertions, {deletions} deletions, {substitutions} substitutions, "
        f"over {total} reference {rate.unit}s ({total - deletions - substitutions} correct)"
    )
    yield f"Decoded {result['decoded']} of {result['expected']} utterances. The sections below: " + ", ".join(
        title.partition(":")[0] for title in sections
    )
    for title, lines in sections.items():
        yield from ("", title, *lines)


def mark_errors(alignment: list[tuple[str, str]]) -> str:
    """Each run of errors becomes one `(ref->hyp)`."""
    parts = []
    for is_right, run in itertools.groupby(alignment, key=lambda pair: pair[0] == pair[1]):
        ref, hyp = (" ".join(filter(None, words)) or "*" for words in zip(*run, strict=True))
        parts.append(ref if is_right else f"({ref}->{hyp})")
    return " ".join(parts)


def _word_statistics(pairs: Counter[tuple[str, str]]) -> Iterator[str]:
    in_ref, in_hyp = Counter[str](), Counter[str]()
    for (ref, hyp), count in pairs.items():
        in_ref[ref] += count
        in_hyp[hyp] += count
    errors = {word: in_ref[word] + in_hyp[word] - 2 * pairs[word, word] for word in in_ref | in_hyp if word}
    for word in sorted(errors, key=lambda word: (-errors[word], word)):
        yield f"{word}   {pairs[word, word]} {errors[word]} {in_ref[word]} {in_hyp[word]}"
