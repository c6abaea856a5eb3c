"""Finding out how a recipe's model subsamples, tokenizes and aligns. There are too many kinds to assume any."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recipe_guard.guards.lengths import Encoder, OutputFrames
from recipe_guard.runtime.failures import is_fatal, is_out_of_memory

Tokenize = Callable[[list[str]], Sequence[Sequence[int]]]

_UNCHANGED_TEXTS = ("batch['supervisions']['text']", "supervisions['text']")
_TOKENIZING_CALLS = {"encode": "texts, out_type=int", "texts_to_ids": "texts"}


def unwrapped(model: nn.Module) -> Any:
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


class LossSource:
    """What the source of a script's `compute_loss` shows."""

    def __init__(self, compute_loss: Callable[..., Any]) -> None:
        self._parameters = inspect.signature(compute_loss).parameters
        self._nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(compute_loss)))))
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        self.tokenizing = self._find_tokenizing()  # (argument, method)

    def tokenize(self, arguments: Mapping[str, Any]) -> Tokenize | None:
        if not self.tokenizing:
            return None
        argument, name = self.tokenizing
        options = {"out_type": int} if name == "encode" else {}
        if not (method := getattr(arguments.get(argument), name, None)):  # its lexicon is of phones
            return None

        def tokenize(texts: list[str]) -> Sequence[Sequence[int]]:
            tokens = method(texts, **options) if texts else []
            return tokens.tolist() if hasattr(tokens, "tolist") else tokens

        return tokenize

    def heads(self, model: nn.Module, params: Mapping[str, Any]) -> list[str]:
        calls_ctc = any(ast.unparse(call.func).endswith("ctc_loss") for call in self._calls)
        has = {"transducer": hasattr(unwrapped(model), "simple_am_proj"), "ctc": params.get("use_ctc", calls_ctc)}
        return [head for head, is_there in has.items() if is_there]

    def _find_tokenizing(self) -> tuple[str, str] | None:
        """Only where the transcripts go to the tokenizer as they are. A guess could reject valid utterances."""
        for node in self._nodes:
            is_assignment = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "texts"
            if is_assignment and ast.unparse(node.value) not in _UNCHANGED_TEXTS:  # type: ignore[attr-defined]
                return None
        calls = {ast.unparse(call) for call in self._calls}
        found = (
            (argument, method)
            for argument in self._parameters
            for method, arguments in _TOKENIZING_CALLS.items()
            if f"{argument}.{method}({arguments})" in calls
        )
        return next(found, None)


def measure_subsampling(model: nn.Module, feature_dim: int) -> OutputFrames | None:
    for encoder in _encoders(unwrapped(model)):
        try:
            measured = OutputFrames(model, encoder, feature_dim)
            # A model that takes (B, F, T) works by chance at one length.
            if measured(2 * measured.shortest + 100):
                return measured
        except Exception as error:  # this model is not called that way
            if is_fatal(error) or is_out_of_memory(error):
                raise
    return None


def _encoders(model: Any) -> Iterator[Encoder]:
    def whole_model(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        output = model(features)
        output = output[0] if isinstance(output, tuple) else output
        return output, torch.tensor([output.size(1)])

    def with_lengths(encoder: Callable[..., Any]) -> Encoder:
        def checked(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
            output, output_lengths = encoder(features, lengths)[:2]
            if output_lengths.shape != lengths.shape or output_lengths.is_floating_point():
                raise TypeError("The second result is not the lengths.")
            return output, output_lengths

        return checked

    yield from (with_lengths(getattr(model, name)) for name in ("forward_encoder", "encoder") if hasattr(model, name))
    yield whole_model
