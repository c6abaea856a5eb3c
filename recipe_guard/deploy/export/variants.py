"""The recognisers that an export holds: each one's files, and the lines of Python that run it."""

from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.feasibility import HEADS
from recipe_guard.common.features import SAMPLE_RATE

TOKENS_FILE, VOCABULARY_FILE = "tokens.txt", "bpe.vocab"

# The stem of each file, by the argument of sherpa-onnx that names it.
_GRAPHS = {"transducer": {"encoder": "encoder", "decoder": "decoder", "joiner": "joiner"}, "ctc": {"model": "ctc"}}
_CONSTRUCTORS = {
    ("transducer", False): "OfflineRecognizer.from_transducer",
    ("transducer", True): "OnlineRecognizer.from_transducer",
    ("ctc", False): "OfflineRecognizer.from_zipformer_ctc",
    ("ctc", True): "OnlineRecognizer.from_zipformer2_ctc",
}


@dataclass(frozen=True)
class Variant:
    head: str
    precision: str  # float32 or int8

    def __str__(self) -> str:
        return f"{self.head}, {self.precision}"

    @property
    def files(self) -> dict[str, str]:
        suffix = ".int8.onnx" if self.precision == "int8" else ".onnx"
        return {argument: stem + suffix for argument, stem in _GRAPHS[self.head].items()}


MODEL_FILES = (
    *(name for head in HEADS["both"] for bits in ("float32", "int8") for name in Variant(head, bits).files.values()),
    TOKENS_FILE,
    VOCABULARY_FILE,
)


@dataclass(frozen=True)
class Usage:
    """How sherpa-onnx is to be called. The comparison runs the same lines that the user is given."""

    tail_seconds: float | None  # the silence that flushes a streaming model. None for any other
    has_byte_tokens: bool
    num_threads: int

    def lines(self, variant: Variant, folder: Path) -> str:
        """They define `transcribe(samples, rate)`."""
        return "\n".join(["import sherpa_onnx, soxr", "", self.loading(variant, folder), "", self._transcribing()])

    def loading(self, variant: Variant, folder: Path) -> str:
        files = variant.files | {"tokens": TOKENS_FILE}
        arguments = "".join(f"    {argument}={str(folder / name)!r},\n" for argument, name in files.items())
        constructor = _CONSTRUCTORS[variant.head, self.tail_seconds is not None]
        return f"recognizer = sherpa_onnx.{constructor}(\n{arguments}    num_threads={self.num_threads},\n)"

    def _transcribing(self) -> str:
        body = [
            "stream = recognizer.create_stream()",
            f"stream.accept_waveform({SAMPLE_RATE}, soxr.resample(samples, rate, {SAMPLE_RATE}))",
        ]
        if self.tail_seconds is None:
            body += ["recognizer.decode_stream(stream)"]
            result = "stream.result"
        else:
            body += [
                f"stream.accept_waveform({SAMPLE_RATE}, [0.0] * {round(self.tail_seconds * SAMPLE_RATE)})",
                "stream.input_finished()",
                "while recognizer.is_ready(stream):",
                "    recognizer.decode_stream(stream)",
            ]
            result = "recognizer.get_result_all(stream)"
        # `text` drops the spaces of Korean and those before a sign, but only it joins bytes into characters.
        text = f"{result}.text" if self.has_byte_tokens else f"''.join({result}.tokens)"
        return "\n    ".join(["def transcribe(samples, rate):", *body, f"return {text}.strip()"])
