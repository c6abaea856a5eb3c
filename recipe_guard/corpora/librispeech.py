"""LibriSpeech, from OpenSLR and through lhotse's own prepare function."""

import logging
from collections.abc import Iterator
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json, digest, read_json, write_json, write_jsonl
from recipe_guard.corpora.archives import download_and_unpack
from recipe_guard.runtime.processes import usable_cores

log = logging.getLogger(__name__)

_ARCHIVES = "https://www.openslr.org/resources/12"
_FOLDER = "LibriSpeech"  # what the archives unpack to


def prepare(corpus_dir: Path | None, out: Path, full: bool) -> None:
    splits = {
        "train": ["train-clean-100", *(["train-clean-360", "train-other-500"] if full else [])],
        "dev": ["dev-clean", "dev-other"],
        "test-clean": ["test-clean"],
        "test-other": ["test-other"],
    }
    root = _get(corpus_dir or Path("download"), [part for parts in splits.values() for part in parts])
    for name, parts in splits.items():
        manifest, stamp = out / f"{name}.jsonl.gz", out / f"{name}.json"
        transcripts = sorted(path for part in parts for path in (root / part).rglob("*.trans.txt"))
        fingerprint = digest([(str(p), p.stat().st_mtime_ns, p.parent.stat().st_mtime_ns) for p in transcripts])
        if not (manifest.exists() and stamp.exists() and read_json(stamp)["fingerprint"] == fingerprint):
            write_jsonl(manifest, _cuts(root, parts, transcripts))
            write_json(stamp, {"fingerprint": fingerprint})


def _get(corpus_dir: Path, parts: list[str]) -> Path:
    """The folder of the parts, which is `corpus_dir` or the `LibriSpeech` in it."""
    holds_parts = corpus_dir.name == _FOLDER or any((corpus_dir / part).is_dir() for part in parts)
    root = (corpus_dir if holds_parts else corpus_dir / _FOLDER).absolute()
    mark = root.parent / ".librispeech-unpacking"  # left by a release that unpacked in place
    if mark.exists():
        if (unfinished := root / mark.read_text()).is_dir():
            raise RecipeError(f"{unfinished} may be only partly unpacked. Remove it if so, and then remove {mark}.")
        mark.unlink()
    for part in (part for part in parts if not (root / part).is_dir()):
        if root.name != _FOLDER:
            raise RecipeError(f"{root} has no {part}. Add it, or pass --full-libri false if it is a training part.")
        download_and_unpack(f"{_ARCHIVES}/{part}.tar.gz", root.parent, root / part)
    return root


def _cuts(root: Path, parts: list[str], transcripts: list[Path]) -> Iterator[Json]:
    from lhotse import CutSet
    from lhotse.recipes.librispeech import prepare_librispeech

    try:
        manifests = prepare_librispeech(root, dataset_parts=parts, num_jobs=usable_cores())
    except (AssertionError, RuntimeError, ValueError) as error:
        raise RecipeError(f"lhotse cannot read {', '.join(parts)} in {root}: {error}. Unpack it again.") from None
    found = set()
    for part in parts:
        for cut in CutSet.from_manifests(**manifests[part]):
            found.add(cut.supervisions[0].id)
            yield cut.with_id(cut.supervisions[0].id).to_dict()
    # lhotse passes over an utterance whose audio is missing, which would shrink a test set unnoticed.
    for path in transcripts:
        for name in (line.split()[0] for line in path.read_text("utf-8").splitlines()):
            if name not in found:
                raise RecipeError(f"{path} lists {name}, whose audio is missing. Unpack that part again.")
