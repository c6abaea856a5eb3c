"""Opening, averaging and saving the checkpoints of either trainer. torch is imported only when one is opened."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipe_guard.common.errors import RecipeError, UsageError, first_line
from recipe_guard.common.files import FORMAT_VERSION, check_format_version, digest, file_digest

if TYPE_CHECKING:
    from torch import nn

Checkpoint = dict[str, Any]

PORTABLE_FILE = "weights.safetensors"  # of an export
START = "start.pt"  # in a run that leaves weights frozen: all that it began with. Its checkpoints hold only the rest


def load(path: Path, device: str = "cpu") -> Checkpoint:
    from recipe_guard.experiment.safe_load import safe_load

    if not path.exists():
        raise UsageError(f"There is no {path}.")
    try:
        checkpoint = _load_portable(path) if path.suffix == ".safetensors" else safe_load(path, device)
    except Exception as error:  # a damaged archive fails in many ways
        raise RecipeError(f"{path} does not open as a checkpoint ({first_line(error)}). Move it away.") from None
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("model"), dict):
        raise RecipeError(f"{path} is not a checkpoint: it has no `model`, as epoch-N.pt and pretrained.pt do.")
    check_format_version(checkpoint.get("format_version", FORMAT_VERSION), path)
    if device != "meta" and (name := first_non_finite(checkpoint | {"optimizer": None})):
        raise RecipeError(f"{path} has weights that are not finite, the first being {name}. Move it away.")
    return checkpoint


def save_portable(checkpoint: Checkpoint, path: Path) -> None:
    """As safetensors, which any program can open without running code. All but the `model` must be JSON."""
    from safetensors.torch import save

    weights = {name: weight.contiguous().clone() for name, weight in checkpoint["model"].items()}  # it takes no views
    described = {name: value for name, value in checkpoint.items() if name != "model"}
    path.write_bytes(save(weights, {"checkpoint": json.dumps({"format_version": FORMAT_VERSION} | described)}))


def _load_portable(path: Path) -> Checkpoint:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        described: Checkpoint = json.loads((file.metadata() or {}).get("checkpoint", "{}"))
        return described | {"model": {name: file.get_tensor(name) for name in file.keys()}}  # noqa: SIM118


def peek(path: Path) -> Checkpoint:
    """Quick at any size: the tensors have their shapes, but no content."""
    return load(path, "meta")


def with_frozen_weights(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """The checkpoint from `path`, with the weights that it leaves to `START`."""
    if "start_fingerprint" not in checkpoint:
        return checkpoint
    if not (start := path.with_name(START)).exists() or fingerprint(start) != checkpoint["start_fingerprint"]:
        raise RecipeError(f"{path} holds only the weights that were trained. Put its run's own {START} beside it.")
    return checkpoint | {"model": load(start)["model"] | checkpoint["model"]}


def is_wav2vec2(checkpoint: Checkpoint) -> bool:
    """Of that kind, and fine-tuned by our trainer. It takes a `run.json` too."""
    return "transformers" in checkpoint.get("model_settings", ())


def is_ours(checkpoint: Checkpoint) -> bool:
    """Whether our own trainer wrote it, and not an icefall recipe."""
    return "model_settings" in checkpoint


def require_kind(checkpoint: Checkpoint, path: Path, ours: bool) -> None:
    if ours and not is_ours(checkpoint):
        raise UsageError(f"{path} is not recipe_guard's own Conformer. If it is icefall's, name its --icefall-recipe.")
    if is_ours(checkpoint) and not ours:
        kind = "of wav2vec2's kind" if is_wav2vec2(checkpoint) else "recipe_guard's own Conformer"
        raise UsageError(f"{path} is {kind}. Leave out --icefall-recipe, or name another folder.")


def fingerprint(path: Path) -> str:
    """Of a file's content. A checkpoint is an archive, whose checksums spare reading its gigabytes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return digest([(each.CRC, each.file_size) for each in archive.infolist()])
    except zipfile.BadZipFile:
        return file_digest(path)


def load_weights(model: "nn.Module", weights: Mapping[str, Any], path: Path) -> None:
    try:
        model.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        raise RecipeError(f"{path} does not fit the model that it describes: {' '.join(str(error).split())}") from None


@dataclass(frozen=True)
class Average:
    """The weights of the `count` epochs that end with `epoch`."""

    epoch: int
    count: int
    paths: list[Path]  # the files that they come from
    is_running: bool = False  # icefall's mean over all the steps between two files, and not the mean of the files

    def load(self) -> Checkpoint:
        """The last checkpoint, with the averaged weights as its `model`."""
        last, part = load(self.paths[-1]), "model_avg" if self.is_running else "model"
        total: dict[str, Any] = {}
        count = 0
        for path in self.paths:
            checkpoint = last if path == self.paths[-1] else load(path)
            if _identity(checkpoint) != _identity(last):
                raise RecipeError(f"{path} and {self.paths[-1]} hold different models. Move one away, or lower --avg.")
            # A running average is the mean since training began, so the difference of two sums is what lies between.
            times = running_updates(checkpoint) * (1 if checkpoint is last else -1) if self.is_running else 1
            total = {name: times * weight.double() + total.get(name, 0.0) for name, weight in checkpoint[part].items()}
            count += times
        mean = {
            name.removeprefix("module."): (total[name] / count).to(each.dtype) if each.is_floating_point() else each
            for name, each in last[part].items()
        }
        return with_frozen_weights(last | {"model": mean}, self.paths[-1])

    def fingerprint(self) -> str:
        return digest(*map(fingerprint, self.paths))


def running_updates(checkpoint: Checkpoint) -> int:
    """How often icefall has added the weights to their running average. 0 if it keeps none."""
    if not checkpoint.get("model_avg") or not checkpoint.get("average_period"):
        return 0
    return int(checkpoint.get("batch_idx_train", 0) // checkpoint["average_period"])


def _identity(checkpoint: Checkpoint) -> tuple[Any, ...]:
    return checkpoint.get("tokenizer_fingerprint"), {name: each.shape for name, each in checkpoint["model"].items()}


def first_non_finite(checkpoint: Checkpoint) -> str | None:
    from recipe_guard.common.finite import is_finite

    weights = [*(checkpoint.get("model_avg") or {}).items(), *checkpoint["model"].items()]
    for name, value in (*weights, ("the optimizer's state", checkpoint.get("optimizer"))):
        if not is_finite(value) and not _is_attention_mask(value):
            return str(name)
    return None


def _is_attention_mask(value: Any) -> bool:
    return hasattr(value, "isneginf") and bool(((value == 0) | value.isneginf()).all())
