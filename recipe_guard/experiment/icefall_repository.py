"""The checkpoint and the tokenizer of a published icefall model.

Most have exp/pretrained.pt and data/lang_bpe_500/bpe.model, among gigabytes of graphs, exports and epochs.
"""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

import sentencepiece as spm

from recipe_guard.common.console import some
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.experiment import checkpoints

_TOKENIZERS = ("bpe.model", "bbpe.model")
# The best kind comes first: the usual name, then other averages, such as pretrained-epoch-30-avg-9.pt.
_AVERAGES = (r"pretrained\.pt", r"(pretrain|epoch.*avg).*\.pt")
_EPOCH = re.compile(r"epoch-([0-9]+)\.pt")
_PER_TOKEN = ("decoder.embedding.weight", "ctc_output.1.weight", "encoder_output_layer.1.weight")
_LFS_POINTER = b"version https://git-lfs"


def needed_files(names: Iterable[str]) -> list[str]:
    """Of a repository's files, those to download. Empty if it holds no icefall model."""
    paths = list(map(PurePath, names))
    if not (checkpoint := _choose_checkpoint(paths)):
        return []
    return [str(path) for path in paths if path == checkpoint or path.name in _TOKENIZERS]


def checkpoint_in(folder: Path) -> Path | None:
    found = _choose_checkpoint([*folder.glob("*.pt"), *folder.glob("exp*/*.pt")])
    return _fetched(Path(found)) if found else None


def tokenizer_of(checkpoint: Path) -> Path | None:
    """Of several, the one with as many pieces as the model has tokens."""
    root = checkpoint.parent.parent if checkpoint.parent.name.startswith("exp") else checkpoint.parent
    patterns = [f"{folder}{name}" for folder in ("", "lang*/", "data/lang*/") for name in _TOKENIZERS]
    # A folder that `prepare` wrote has a tokenizer of the new text, which may have the same size by chance.
    found = [path for each in patterns for path in root.glob(each) if not (path.parent.parent / ".stages").exists()]
    if len(found) > 1:
        weights = checkpoints.peek(checkpoint)["model"]
        sizes = {len(weights[name]) for name in _PER_TOKEN if name in weights}
        fitting = (path for path in found if not _is_pointer(path) and _pieces_in(path) in sizes)
        found = list({path.read_bytes(): path for path in fitting}.values())
    return _fetched(found[0]) if len(found) == 1 else None


def _choose_checkpoint(paths: Iterable[PurePath]) -> PurePath | None:
    paths = sorted(path for path in paths if "jit" not in path.name and "lm" not in path.parent.name.split("_"))
    for pattern in _AVERAGES:
        found = [path for path in paths if re.fullmatch(pattern, path.name)]
        if len(found) > 1:
            raise UsageError(
                f"There are several models: {some(list(map(str, found)))}. Give --finetune-from the file of one."
            )
        if found:
            return found[0]
    epochs = {path: int(match[1]) for path in paths if (match := _EPOCH.fullmatch(path.name))}
    return max(epochs, key=epochs.__getitem__, default=None)


def _pieces_in(tokenizer: Path) -> int:
    try:
        return int(spm.SentencePieceProcessor(model_file=str(tokenizer)).get_piece_size())
    except RuntimeError:
        raise RecipeError(f"{tokenizer} is not a sentencepiece model.") from None


def _is_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def _fetched(path: Path) -> Path:
    """icefall's docs have users clone a repository without its large files."""
    if _is_pointer(path):
        raise UsageError(f"{path} is only a Git LFS pointer. In its folder, run: git lfs pull --include {path.name}")
    return path
