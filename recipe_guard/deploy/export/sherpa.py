"""What sherpa-onnx needs of an export: its files, its vocabulary, and the lines of Python that run it."""

import itertools
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.common.files import numbered_lines, write_lines
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.text.scripts import NOTABLE_SHARE, UNSPACED_CHARACTER
from recipe_guard.models.tokenizer import SPECIAL_PIECES, Tokenizer

TOKENS_FILE, VOCABULARY_FILE = "tokens.txt", "bpe.vocab"
WEIGHTS_SUFFIX = ".weights"  # of the file beside a graph that is too large to hold them
WAVEFORM_TYPE = "omnilingual"  # sherpa-onnx's name for a CTC model that takes samples

# The stem of each file, by the argument of sherpa-onnx that names it.
_GRAPHS = {"transducer": {"encoder": "encoder", "decoder": "decoder", "joiner": "joiner"}, "ctc": {"model": "ctc"}}
_CONSTRUCTORS = {
    ("transducer", False): "OfflineRecognizer.from_transducer",
    ("transducer", True): "OnlineRecognizer.from_transducer",
    ("ctc", False): "OfflineRecognizer.from_zipformer_ctc",
    ("ctc", True): "OnlineRecognizer.from_zipformer2_ctc",
}
_MARK_OF_BYTE_LEVEL = 0xC6  # sherpa-onnx takes tokens.txt for byte-level BPE if that is its highest byte
# It imports nothing of recipe_guard, as a user's program would not. It ends when its parent closes the pipe.
_SERVING = """
import pickle, sys, time
while True:
    samples, rate = pickle.load(sys.stdin.buffer)
    began = time.perf_counter()
    text = transcribe(samples, rate)
    pickle.dump((text, time.perf_counter() - began), sys.stdout.buffer)
    sys.stdout.flush()
"""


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


def write_vocabulary(tokenizer: Tokenizer, folder: Path) -> None:
    symbols = tokenizer.pieces
    if (max("".join(symbols).replace("\u2581", "").encode()) == _MARK_OF_BYTE_LEVEL) != tokenizer.is_byte_level:
        symbols = [*symbols, "<\u0180>" if tokenizer.is_byte_level else "<\ufffd>"]  # one more, which is never emitted
    write_lines(folder / TOKENS_FILE, (f"{symbol} {number}" for number, symbol in enumerate(symbols)))
    write_lines(folder / VOCABULARY_FILE, map("{}\t{:.9g}".format, tokenizer.pieces, _unigram_scores(tokenizer)))


def without_paths(tokenizer: Tokenizer) -> bytes:
    """A sentencepiece model remembers the files that it was trained on and written to."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(tokenizer.model)
    if not model.trainer_spec.input and not model.trainer_spec.model_prefix:
        return tokenizer.model
    model.trainer_spec.ClearField("input")
    model.trainer_spec.ClearField("model_prefix")
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    return bytes(model.SerializeToString())


def read_vocabulary(path: Path) -> Tokenizer:
    """The tokenizer that a bpe.vocab was written for."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model, kinds = ModelProto(), ModelProto.SentencePiece
    special = dict(zip(SPECIAL_PIECES, (kinds.CONTROL, kinds.CONTROL, kinds.UNKNOWN), strict=True))
    special |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    for _, line in numbered_lines(path):
        piece, _, score = line.decode().rpartition("\t")
        model.pieces.add(piece=piece, score=float(score), type=special.get(piece, kinds.NORMAL))
    scores = [each.score for each in model.pieces]
    if min(scores) >= 0 or all(map(float.is_integer, scores)):  # a unigram model has logarithms of probabilities
        model.trainer_spec.model_type = model.trainer_spec.BPE
        for rank, each in enumerate(model.pieces):
            each.score = -rank
    model.trainer_spec.byte_fallback = any(each.type == kinds.BYTE for each in model.pieces)
    # No space starts the transcripts of a model of characters.
    model.normalizer_spec.add_dummy_prefix = any(
        len(each.piece) > 1 for each in model.pieces if each.type == kinds.NORMAL
    )
    return Tokenizer(model.SerializeToString(), str(path))


def _unigram_scores(tokenizer: Tokenizer) -> list[float]:
    """sherpa-onnx spells a hotword with the pieces whose scores have the greatest sum, as a unigram model does.

    BPE applies merges in their order instead, and its scores only count down. So a piece gets the worth of the merges
    that make it, and that worth falls so fast that an early merge outweighs the later ones that it prevents.
    """
    if not all(score.is_integer() for score in tokenizer.scores):
        return tokenizer.scores
    ranks = {piece: 3 - score for piece, score in zip(tokenizer.pieces, tokenizer.scores, strict=True)}

    def worth(piece: str) -> float:
        parts, total = list(piece), 0.0
        while merges := [(ranks[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ranks]:
            rank, at = min(merges)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
            total += rank**-2
        return total

    return list(map(worth, tokenizer.pieces))


def modeling_unit(tokenizer: Tokenizer) -> str | None:
    """How sherpa-onnx must split a hotword. None for phrases of a script without spaces, which it cannot spell."""
    if tokenizer.is_byte_level:
        return "bbpe"
    pieces = [piece.lstrip("\u2581") for piece in tokenizer.pieces if piece not in SPECIAL_PIECES]
    unspaced = list(filter(UNSPACED_CHARACTER.search, pieces))
    if len(unspaced) < NOTABLE_SHARE * len(pieces):
        return "bpe"
    if sum(len(piece) > 1 for piece in unspaced) > NOTABLE_SHARE * len(unspaced):
        return None
    return "cjkchar+bpe" if any(piece.isascii() and piece.isalpha() for piece in pieces) else "cjkchar"


def hotword_arguments(folder: Path, unit: str) -> str:
    search = {"decoding_method": "modified_beam_search", "hotwords_file": "hotwords.txt", "modeling_unit": unit}
    search["bpe_vocab"] = str(folder / VOCABULARY_FILE)
    return ", ".join(f"{name}={value!r}" for name, value in search.items())


@dataclass(frozen=True)
class Usage:
    """How sherpa-onnx is to be called. The comparison runs the same lines that the user is given."""

    tail_seconds: float | None  # the silence that flushes a streaming model. None for any other
    has_byte_tokens: bool
    num_threads: int
    takes_waveforms: bool = False

    def lines(self, variant: Variant, folder: Path) -> str:
        """They define `transcribe(samples, rate)`."""
        return "\n".join(["import sherpa_onnx, soxr", "", self.loading(variant, folder), "", self._transcribing()])

    def loading(self, variant: Variant, folder: Path) -> str:
        files = {argument: str(folder / name) for argument, name in (variant.files | {"tokens": TOKENS_FILE}).items()}
        arguments = "".join(f"    {argument}={value!r},\n" for argument, value in files.items())
        constructor = _CONSTRUCTORS[variant.head, self.tail_seconds is not None]
        if self.takes_waveforms:
            constructor = "OfflineRecognizer.from_omnilingual_asr_ctc"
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


class SherpaFailed(RecipeError):
    pass


class SherpaProcess:
    """sherpa-onnx in a process of its own, since it answers a bad file by exiting instead of raising."""

    def __init__(self, name: str, lines: str) -> None:
        """`lines` are Python that defines `transcribe(samples, rate)`."""
        self._name, self._messages = name, tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", "-c", lines + _SERVING]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._messages)

    def transcribe(self, samples: Samples, what: str) -> tuple[str, float]:
        """The text, and the seconds that it took. `what` names the samples in an error."""
        assert self._child.stdin
        assert self._child.stdout
        try:
            pickle.dump((samples, SAMPLE_RATE), self._child.stdin)
            self._child.stdin.flush()
            text, seconds = pickle.load(self._child.stdout)
        except (BrokenPipeError, EOFError):
            raise SherpaFailed(f"{self._name}: sherpa-onnx failed on {what} ({self._last_message()}).") from None
        return " ".join(text.split()), seconds

    def close(self) -> None:
        self._child.kill()
        with suppress(BrokenPipeError), self._messages, self._child:
            pass

    def _last_message(self) -> str:
        status = self._child.wait()
        self._messages.seek(0)
        lines = self._messages.read().decode(errors="replace").strip().splitlines()
        return lines[-1].strip().rstrip(".") if lines else f"exit status {status}"
