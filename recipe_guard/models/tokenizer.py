"""A sentencepiece model with icefall's special symbols."""

import codecs
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from operator import iadd
from pathlib import Path

import sentencepiece as spm

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.common.files import digest

SPECIAL_PIECES = ("<blk>", "<sos/eos>", "<unk>")
_WORDS_TO_REMEMBER = 100_000
_SPACE = "\u2581"


class _TokensByWord(dict[str, list[int]]):
    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> list[int]:
        if len(self) >= _WORDS_TO_REMEMBER:
            self.clear()
        return self.setdefault(word, self._encode(word))


class Tokenizer:
    def __init__(self, model: bytes, name: str = "the tokenizer") -> None:
        self.model = model
        self._processor = spm.SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(model)
        except RuntimeError:
            raise RecipeError(f"{name} is not a sentencepiece model.") from None
        self.pieces: list[str] = [self._processor.id_to_piece(i) for i in range(self._processor.get_piece_size())]
        if self.pieces[:1] != [SPECIAL_PIECES[BLANK_ID]]:
            raise RecipeError(
                f"{name} starts with the pieces {self.pieces[:3]}, but piece 0 must be <blk>, as in icefall. "
                "Leave out --bpe-model to have one trained."
            )
        self.unknown_id: int = self._processor.unk_id()
        # Words repeat, so remembering their tokens is several times faster, where that gives the same result.
        self._encode_word = _TokensByWord(self._processor.encode).__getitem__
        spans_words = any(_SPACE in piece[1:] for piece in self.pieces)
        self._goes_word_by_word = not spans_words and self._processor.encode("a a") == 2 * self._encode_word("a")

    @classmethod
    def load(cls, path: Path) -> "Tokenizer":
        return cls(path.read_bytes(), str(path))

    @property
    def fingerprint(self) -> str:
        return digest(self.pieces)

    @property
    def scores(self) -> list[float]:
        """Of each piece, by which sentencepiece chooses how to split a word."""
        return [self._processor.get_score(i) for i in range(len(self))]

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not self._goes_word_by_word:
            return [self._processor.encode(text) for text in texts]
        return [reduce(iadd, map(self._encode_word, text.split(" ")), []) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self._processor.decode(list(tokens)).split())

    def encode_with_surfaces(self, text: str) -> tuple[list[int], list[str]]:
        """An unknown token has the characters that it stands for."""
        tokens, pieces = self._processor.encode(text), self._processor.encode(text, out_type=str)
        rows = zip(tokens, pieces, self.surfaces(tokens), strict=True)
        return tokens, [piece.replace(_SPACE, " ") if token == self.unknown_id else own for token, piece, own in rows]

    def surfaces(self, tokens: Sequence[int]) -> list[str]:
        """What each token adds to the text. Of tokens that spell a character in bytes, the last has it."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(self._surface_bytes[token]) for token in tokens]

    @cached_property
    def _surface_bytes(self) -> list[bytes]:
        def surface(token: int, piece: str) -> bytes:
            if self._processor.is_byte(token):
                return bytes([int(piece[1:-1], 16)])
            is_special = token == self.unknown_id or self._processor.is_control(token)
            return str(self._processor.decode([token]) if is_special else piece.replace(_SPACE, " ")).encode()

        return [surface(token, piece) for token, piece in enumerate(self.pieces)]
