"""What a user can ask of an export. Imports no torch."""

import importlib.util
import shlex
import sys
from dataclasses import dataclass

from recipe_guard.common.errors import UsageError
from recipe_guard.common.options import COUNT, NOT_NEGATIVE, automatic, option, switch


@dataclass(frozen=True)
class ExportOptions:
    int8: bool = switch(False, "Also write *.int8.onnx, with 8-bit weights.")
    tolerance: float = option(
        1.0, NOT_NEGATIVE, "The percentage of words that may change. For int8, the points that the error rate may rise."
    )
    num_threads: int = option(1, COUNT, "For sherpa-onnx.")
    chunk_size: int | None = automatic(COUNT, "N", "Of a causal Zipformer, in frames of 20 ms. auto is as in decoding.")
    left_context_frames: int | None = automatic(COUNT, "N", "Likewise.")


def require_export_extra() -> None:
    if absent := [name for name in ("onnx", "onnxruntime", "sherpa_onnx") if not importlib.util.find_spec(name)]:
        command = f"{shlex.quote(sys.executable)} -m pip install 'recipe-guard[export]'"  # run.sh activates no venv
        raise UsageError(f"Exporting needs {', '.join(absent)}. Run: {command}")
