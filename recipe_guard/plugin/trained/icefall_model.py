"""An icefall recipe's model, built by its own train.py from the flags in its checkpoint."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.feasibility import SUBSAMPLING
from recipe_guard.common.features import NUM_MEL_BINS, SILENCE
from recipe_guard.decode.options import ModelOptions, UnsupportedModel
from recipe_guard.decode.streaming import TAIL_FRAMES, StreamingEncoder
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.experiment.checkpoints import Checkpoint, load_weights, peek
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.safe_load import restrict_torch_load
from recipe_guard.losses.backend import import_k2
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.models.transducer import TransducerHead
from recipe_guard.plugin import k2_shim
from recipe_guard.plugin.script.flags import model_flags
from recipe_guard.plugin.script.patching import explaining_import_errors, import_paths
from recipe_guard.plugin.trained.origin import find_script, find_tokenizer, for_decoding
from recipe_guard.plugin.trained.zipformer import (
    StreamingZipformer,
    forget_positions,
    has_one_chunking,
    require_zipformer,
    speed_up_subsampling,
)

_BUILDERS = ("get_model", "get_transducer_model")
# A streaming encoder, known by one of these flags, needs silence after its last word. Its decode.py appends it too.
_STREAMING_FLAGS = ("causal", "decode_chunk_len", "chunk_length", "segment_length", "rnn_hidden_size")
_USUAL_LONGEST_SECONDS = 20.0  # the recipes' own filter


class RecipeModules:
    """A recipe's modules have names such as `model` and `decoder`, which the program or a second recipe may use too.

    So they are in `sys.modules` only inside `importable`, as is the stand-in for k2.
    """

    def __init__(self, script: Path) -> None:
        self.script = script
        self._needs_stand_in = not import_k2("auto")
        self._names = {path.stem for path in script.parent.glob("*.py")} | {"icefall", "local"}
        self._names |= {"k2"} if self._needs_stand_in else set()
        self._modules: dict[str, ModuleType] = {}

    def get(self, name: str) -> ModuleType:
        with (
            self.importable(),
            explaining_import_errors(self.script.with_name(f"{name}.py")),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            # train.py sets both as it is imported, and the second can be set only once in a process.
            mock.patch.multiple(torch, set_num_threads=mock.DEFAULT, set_num_interop_threads=mock.DEFAULT),
        ):
            return importlib.import_module(name)

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Inside it, `import scaling` gives the module that the model was built from."""
        before = sys.path[:], sys.meta_path[:], sys.dont_write_bytecode
        programs_own = self._exchange(self._modules)
        sys.path[:], sys.dont_write_bytecode = import_paths(self.script), True
        try:
            if self._needs_stand_in:
                k2_shim.install()
            yield
        finally:
            sys.path[:], sys.meta_path[:], sys.dont_write_bytecode = before
            self._modules = self._exchange(programs_own)

    def _exchange(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}
        sys.modules.update(modules)
        return taken


@dataclass
class IcefallModel(TrainedModel):
    module: Any  # the recipe's AsrModel
    params: Any  # the flags of its training, with the one chunk size and left context of a causal model's decoding
    recipe: RecipeModules

    cpu_batch_seconds = 12.0  # their subsampling is far wider than ours

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        return Experiment(folder).is_icefalls()

    @classmethod
    def load(cls, exp_dir: Path, options: ModelOptions) -> Self:
        average = Experiment(exp_dir).average(options.epoch, options.avg)
        trained, last = average.load(), average.paths[-1]
        modules = RecipeModules(find_script(exp_dir, options.icefall_recipe))
        tokenizer = _load_tokenizer(options.bpe_model or find_tokenizer(exp_dir, trained), trained, last)
        module, params = _build(modules, for_decoding(trained))
        load_weights(module, trained["model"], last)
        speed_up_subsampling(module)
        longest = Experiment(exp_dir).provenance().longest_seconds or _USUAL_LONGEST_SECONDS
        return cls(module.eval(), tokenizer, _heads(module), average.paths, longest, params, modules)

    @classmethod
    def in_training(cls, module: nn.Module, tokenizer: Tokenizer, params: Any, script: Path) -> "IcefallModel | None":
        """The model that `script` is training. None if it is of a kind that only its own scripts can decode."""
        if not _takes_our_features(params) or not _heads(module):
            return None
        return cls(module, tokenizer, _heads(module), [], _USUAL_LONGEST_SECONDS, params, RecipeModules(script))

    def forward_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if any(map(self.params.get, _STREAMING_FLAGS)):
            features = functional.pad(features, (0, 0, 0, TAIL_FRAMES), value=SILENCE)
            lengths = lengths + TAIL_FRAMES
        encoder = getattr(self.module, "forward_encoder", None) or self.module.encoder
        return encoder(features, lengths)[:2]

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        return self.module.ctc_output(encoded)

    @property
    def transducer(self) -> TransducerHead:
        return _IcefallTransducer(self.module)

    @property
    def sherpa_onnx_type(self) -> str:
        require_zipformer(self.recipe.script.parent)
        return "zipformer2"

    def portable_checkpoint(self) -> Checkpoint:
        flags = model_flags(self.recipe.script, peek(self.checkpoints[-1]))  # `params` has only one of its chunk sizes
        return {flag[2:].replace("-", "_"): value for flag, value in flags.items()} | {
            "model": self.module.state_dict()
        }

    def trace_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        forget_positions(self.module.encoder)
        return self.forward_encoder(features, lengths)

    def streaming(self, chunk_size: int | None, left_context_frames: int | None) -> StreamingEncoder | None:
        if not self.params.get("causal") or type(encoder := self.module.encoder).__name__ != "Zipformer2":
            return None
        if not (chunk_size or left_context_frames or has_one_chunking(encoder)):
            return None
        return StreamingZipformer(self.module, chunk_size, left_context_frames)


class _IcefallTransducer(TransducerHead):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._decoder, self.context_size = model.decoder, model.decoder.context_size
        self.output = model.joiner.output_linear
        self.encoder_projection, self.decoder_projection = model.joiner.encoder_proj, model.joiner.decoder_proj
        self.simple_am, self.simple_lm = model.simple_am_proj, model.simple_lm_proj

    def decoder(self, contexts: Tensor) -> Tensor:
        # icefall starts from a single blank, and marks the places before it with -1.
        is_before_the_start = functional.pad(contexts[..., 1:] == Tokenizer.blank_id, (0, 1))
        rows = contexts.masked_fill(is_before_the_start, -1).reshape(-1, self.context_size)
        return self._decoder(rows, need_pad=False).reshape(*contexts.shape[:-1], -1)


def _load_tokenizer(path: Path, trained: dict[str, Any], checkpoint: Path) -> Tokenizer:
    tokenizer = Tokenizer.load(path)
    if trained.get("vocab_size", len(tokenizer)) != len(tokenizer):
        raise RecipeError(
            f"{checkpoint} was trained with another tokenizer than {path} ({trained['vocab_size']} pieces, "
            f"against {len(tokenizer)}). Name its own with --bpe-model."
        )
    return tokenizer


def _build(modules: RecipeModules, trained: dict[str, Any]) -> tuple[nn.Module, Any]:
    script = modules.get(modules.script.stem)
    if not (builder := next((name for name in _BUILDERS if hasattr(script, name)), None)):
        raise UnsupportedModel(modules.script, "the script has no get_model")
    # The checkpoint's word is not enough: recipes for waveforms `eval` some of its flags.
    sources = (path for path in (modules.script, modules.script.with_name("train.py")) if path.exists())
    if not _takes_our_features(trained) or not any(b"feature_dim" in path.read_bytes() for path in sources):
        raise UnsupportedModel(modules.script, f"it does not subsample {NUM_MEL_BINS} mel bins by {SUBSAMPLING}")
    # A flag that is newer than the checkpoint has its default.
    defaults = {action.dest: action.default for action in script.get_parser()._actions}
    params = script.AttributeDict(defaults | trained)
    with modules.importable(), mock.patch.object(torch, "load"):
        restrict_torch_load()  # a flag may name a file for get_model to open
        module = getattr(script, builder)(params)
    if not _heads(module):
        raise UnsupportedModel(modules.script, "it has neither a transducer's projecting joiner nor `ctc_output`")
    return module, params


def _takes_our_features(params: Any) -> bool:
    return (params.get("feature_dim"), params.get("subsampling_factor")) == (NUM_MEL_BINS, SUBSAMPLING)


def _heads(module: Any) -> tuple[str, ...]:
    is_pruned = hasattr(getattr(module, "joiner", None), "encoder_proj") and hasattr(module, "simple_am_proj")
    has = {"transducer": is_pruned, "ctc": hasattr(module, "ctc_output")}
    return tuple(head for head, is_there in has.items() if is_there)
