"""What an icefall checkpoint does not hold: the script that builds its model, and its tokenizer."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import read_json, write_bytes, write_json

_FILE = "recipe.json"
_LOGGED_SCRIPT = re.compile(r"Guards for (.+\.py), with ")


def record_origin(exp_dir: Path, script: Path, params: Mapping[str, Any]) -> None:
    """When training saves its first checkpoint."""
    write_json(exp_dir / _FILE, {"script": str(script)})
    if (tokenizer := named_tokenizer(params)) and tokenizer.is_file():
        write_bytes(exp_dir / "bpe.model", tokenizer.read_bytes())


def find_script(exp_dir: Path, recipe: Path | None) -> Path:
    named = _named_script(exp_dir)
    if recipe:
        scripts = [recipe / name for name in (named.name if named else "train.py", "train.py")]
        if not (script := _first_file(scripts)):
            raise UsageError(f"{recipe} has no train.py. Name a folder such as egs/librispeech/ASR/zipformer.")
        return script
    # icefall keeps an experiment in its recipe's folder.
    if script := _first_file(_places_of(named, exp_dir) if named else [exp_dir.resolve().with_name("train.py")]):
        return script
    problem = f"was trained by {named}, which is not there" if named else "does not say which icefall recipe trained it"
    raise UsageError(f"{exp_dir} {problem}. Name the folder of its train.py with --icefall-recipe.")


def find_tokenizer(exp_dir: Path, params: Mapping[str, Any]) -> Path:
    named = named_tokenizer(params)
    if found := _first_file([exp_dir / "bpe.model", *(_places_of(named, exp_dir) if named else ())]):
        return found
    raise UsageError(
        f"{exp_dir} has no bpe.model{f', and {named} is not there' if named else ''}. "
        "Name the sentencepiece model that it was trained with by --bpe-model."
    )


def _named_script(exp_dir: Path) -> Path | None:
    if (exp_dir / _FILE).exists():
        return Path(read_json(exp_dir / _FILE)["script"])
    for log in sorted(exp_dir.glob("log/log-train-*"), reverse=True):  # of a release that wrote no such file
        if match := _LOGGED_SCRIPT.search(log.read_text(errors="replace")):
            return Path(match[1])
    return None


def named_tokenizer(params: Mapping[str, Any]) -> Path | None:
    if params.get("bpe_model"):
        return Path(params["bpe_model"])
    return Path(params["lang_dir"], "bpe.model") if params.get("lang_dir") else None


def _places_of(path: Path, exp_dir: Path) -> Iterator[Path]:
    """A relative path was typed in a folder above the experiment, as a rule. A checkout may have moved."""
    yield from (folder / path for folder in exp_dir.resolve().parents)
    if "egs" in path.parts and (root := os.environ.get("ICEFALL_ROOT")):
        yield Path(root, *path.parts[path.parts.index("egs") :])


def _first_file(paths: Iterable[Path]) -> Path | None:
    return next((path.resolve() for path in paths if path.is_file()), None)
