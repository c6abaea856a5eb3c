"""Scoring an hour's transcript in one line, and a large test set, beside kaldialign alone."""

import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import call, command


def _kaldialign(ref: str, hyp: str) -> None:
    """What a score holds: the alignments, the CER and the interval."""
    import kaldialign

    refs, hyps = ([line.split()[1:] for line in Path(path).read_text().splitlines()] for path in (ref, hyp))
    for ref_words, hyp_words in zip(refs, hyps, strict=True):
        kaldialign.align(ref_words, hyp_words, "*")
        kaldialign.edit_distance("".join(ref_words), "".join(hyp_words))
    kaldialign.bootstrap_wer_ci(refs, hyps, replications=2000)


def long_and_many(folder: Path) -> Iterator[str]:
    draw = random.Random(0)
    vocabulary = ["".join(draw.choices("ETAOINSHRDLU", k=draw.randint(2, 7))) for _ in range(5000)]
    for lines, words in [(1, 10_000), (20_000, 20)]:
        refs = [draw.choices(vocabulary, k=words) for _ in range(lines)]
        hyps = [[draw.choice(vocabulary) if draw.random() < 0.1 else word for word in ref] for ref in refs]
        for name, texts in (("ref", refs), ("hyp", hyps)):
            (folder / name).write_text("".join(f"u{n} {' '.join(text)}\n" for n, text in enumerate(texts)))
        files = folder / "ref", folder / "hyp"
        yield f"{lines:,} x {words:,} words: ours {command('score', *files)}; kaldialign {call(_kaldialign, *files)}"
