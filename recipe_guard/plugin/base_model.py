"""The icefall checkpoint that fine-tuning starts from."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipe_guard.common.errors import UsageError
from recipe_guard.models.checkpoints import is_ours
from recipe_guard.models.chosen_epochs import chosen_count
from recipe_guard.models.options import Finetuning
from recipe_guard.plugin.script.flags import Flags, model_flags
from recipe_guard.plugin.trained import checkpoints
from recipe_guard.plugin.zipformer_shapes import shape_of

if TYPE_CHECKING:
    from torch import Tensor


def base_shape(finetuning: Finetuning, script: Path, defaults: Flags, bpe_model: Path) -> Flags:
    """The flags of the script that build the base's model. `bpe_model` is the data's."""
    checkpoint, theirs = _load(finetuning), finetuning.bpe_model
    if not finetuning.new_tokenizer and theirs.exists() and theirs.read_bytes() != bpe_model.read_bytes():
        raise UsageError(
            f"{finetuning.checkpoint} was trained with another tokenizer than {bpe_model}. "
            f"{finetuning.other_tokenizer_remedy}"
        )
    # A published pretrained.pt has none of its flags.
    return model_flags(script, checkpoint) or shape_of(checkpoint["model"], defaults)


def base_weights(finetuning: Finetuning) -> dict[str, "Tensor"]:
    """An experiment gives those that it decodes with."""
    checkpoint, exp_dir = _load(finetuning), finetuning.checkpoint.parent
    if finetuning.finetune_from == exp_dir and (
        count := chosen_count(exp_dir, epoch := checkpoint.get("cur_epoch", 0))
    ):
        return checkpoints.averaged(exp_dir, epoch, count, checkpoint)[1]
    return {name.removeprefix("module."): weight for name, weight in checkpoint["model"].items()}


def _load(finetuning: Finetuning) -> dict[str, Any]:
    if is_ours(path := finetuning.checkpoint):
        raise UsageError(f"{path} is recipe_guard's own Conformer. To fine-tune it, leave out --icefall-recipe.")
    if "model" not in (checkpoint := checkpoints.load(path)):
        raise UsageError(f"{path} has no `model`, as icefall's epoch-N.pt and pretrained.pt do.")
    return checkpoint
