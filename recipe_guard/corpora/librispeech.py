"""LibriSpeech, through lhotse's own download and prepare functions."""

import logging
from collections.abc import Iterator
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json, digest, read_json, write_json, write_jsonl
from recipe_guard.runtime.processes import usable_cores

log = logging.getLogger(__name__)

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
    # lhotse deletes a part that lacks its own mark of completion, so it is told only of parts that are absent,
    # or that it was itself unpacking.
    unpacking = root.parent / ".librispeech-unpacking"
    unfinished = unpacking.read_text().split() if unpacking.exists() else []
    for part in (part for part in parts if part in unfinished or not (root / part).is_dir()):
        if root.name != _FOLDER:
            raise RecipeError(f"{root} has no {part}. Add it, or pass --full-libri false if it is a training part.")
        from lhotse.recipes.librispeech import download_librispeech

        root.parent.mkdir(parents=True, exist_ok=True)
        unpacking.write_text(part)
        try:
            download_librispeech(root.parent, dataset_parts=[part])
        except OSError as error:
            raise RecipeError(f"Could not download {part}: {error}. Run again, or pass --corpus-dir.") from None
        unpacking.unlink()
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
