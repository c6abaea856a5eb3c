"""Scoring and comparing, beside kaldialign alone: an hour's transcript in one line, and a large test set."""

import json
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


def _kaldialign_pair(ref: str, hyp_a: str, hyp_b: str) -> None:
    import kaldialign

    texts = ([line.split()[1:] for line in Path(path).read_text().splitlines()] for path in (ref, hyp_a, hyp_b))
    print(f"{kaldialign.bootstrap_wer_ci(*texts, replications=10_000)['p_s2_improv_over_s1']:.1%}")


def paired_bootstrap(folder: Path) -> Iterator[str]:
    draw = random.Random(0)
    refs = [draw.choices(range(5000), k=draw.randint(1, 40)) for _ in range(20_000)]
    for name, rate in (("ref", 0), ("a", 0.1), ("b", 0.1)):
        texts = ([draw.randrange(5000) if draw.random() < rate else word for word in ref] for ref in refs)
        (folder / name).write_text("".join(f"u{n} {' '.join(map(str, text))}\n" for n, text in enumerate(texts)))
    for name in "ab":
        command("score", folder / "ref", folder / name, "--out-dir", folder / f"result-{name}")
    ours = command("compare", folder / "result-a", folder / "result-b", "--json")
    theirs = call(_kaldialign_pair, folder / "ref", folder / "a", folder / "b")
    chance = json.loads(ours.output)["chance_b_better"]
    yield f"{len(refs):,} utterances: ours {ours}, chance {chance:.1%}; kaldialign {theirs}, chance {theirs.output}"
