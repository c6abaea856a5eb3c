"""A sentencepiece model with icefall's special symbols, whose pieces are characters or stand for bytes."""

import codecs
import itertools
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, reduce
from operator import iadd
from pathlib import Path

import sentencepiece as spm

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.common.files import digest

SPECIAL_PIECES = ("<blk>", "<sos/eos>", "<unk>")
_WORDS_TO_REMEMBER = 100_000
_SPACE = "\u2581"

# icefall's byte-level BPE writes printable ASCII as it is, and each other byte as a letter from U+0100 on.
_LETTERS = (chr(code) for code in range(0x100, 0x1A7) if code not in (0x132, 0x133, 0x13F, 0x140, 0x149, 0x17F))
_LETTER_OF_BYTE = [chr(byte) if 0x20 <= byte < 0x7F else next(_LETTERS) for byte in range(256)]
_BYTE_OF_LETTER = {letter: byte for byte, letter in enumerate(_LETTER_OF_BYTE)} | {_SPACE: 0x20}
_STRAY_BYTE = re.compile(rb"[\x00-\x7f][\x80-\xbf]|[\xc0-\xff][^\x80-\xbf]")  # no part of UTF-8 looks so
_START_OF_A_CHARACTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")
# Those recipes put a space around each such character.
_CJK = "[\u1100-\u11ff\u2e80-\ua4cf\ua840-\ud7af\uf900-\ufaff\ufe30-\ufe4f\uff65-\uffdc\U00020000-\U0002ffff]"


class Tokenizer:
    blank_id = BLANK_ID  # the searches count on it, so a model whose blank is another token renumbers its outputs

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
        self.is_byte_level = _stand_for_bytes(self.pieces)
        self.has_byte_tokens = self.is_byte_level or "<0x00>" in self.pieces  # several may spell one character
        # Words repeat, so remembering their tokens is several times faster, where that gives the same result.
        self._encode_word = lru_cache(_WORDS_TO_REMEMBER)(self._encode)
        spans_words = any(_SPACE in piece[1:] for piece in self.pieces)
        self._goes_word_by_word = not spans_words and self._encode("a a") == 2 * self._encode_word("a")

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

    @property
    def alphabet(self) -> list[str]:
        """The pieces as text, by which to tell the case and the characters that the model writes."""
        return [each.decode(errors="ignore") for each in self._surface_bytes] if self.is_byte_level else self.pieces

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return Tokenizer, (self.model,)  # the cache of words cannot be pickled

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not self._goes_word_by_word:
            return list(map(self._encode, texts))
        return [reduce(iadd, map(self._encode_word, text.split(" ")), []) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        text = "".join(self.surfaces(tokens)) if self.is_byte_level else self._processor.decode(list(tokens))
        return " ".join(text.split())

    def encode_with_surfaces(self, text: str) -> tuple[list[int], list[str]]:
        """An unknown token has the characters that it stands for."""
        tokens = self._encode(text)
        if self.is_byte_level:
            return tokens, self._bytes_as_text(map(_bytes_of, self._processor.encode(_as_letters(text), out_type=str)))
        pieces = self._processor.encode(text, out_type=str)
        rows = zip(tokens, pieces, self.surfaces(tokens), strict=True)
        return tokens, [piece.replace(_SPACE, " ") if token == self.unknown_id else own for token, piece, own in rows]

    def surfaces(self, tokens: Sequence[int]) -> list[str]:
        """What each token adds to the text. Of tokens that spell a character in bytes, the last has it."""
        return self._bytes_as_text(self._surface_bytes[token] for token in tokens)

    def _encode(self, text: str) -> list[int]:
        return list(self._processor.encode(_as_letters(text) if self.is_byte_level else text))

    def _bytes_as_text(self, parts: Iterable[bytes]) -> list[str]:
        if not self.is_byte_level:
            return list(map(codecs.getincrementaldecoder("utf-8")("replace").decode, parts))
        surfaces = list(map(codecs.getincrementaldecoder("utf-8")("ignore").decode, parts))
        added = {match.start() for match in re.finditer(f"(?<={_CJK}) (?={_CJK})", "".join(surfaces))}
        places = itertools.count()
        return ["".join(each for each in surface if next(places) not in added) for surface in surfaces]

    @cached_property
    def _surface_bytes(self) -> list[bytes]:
        def surface(token: int, piece: str) -> bytes:
            if self._processor.is_byte(token):
                return bytes([int(piece[1:-1], 16)])
            if self.is_byte_level:
                return b" " if piece in SPECIAL_PIECES else _bytes_of(piece)
            is_special = token == self.unknown_id or self._processor.is_control(token)
            return str(self._processor.decode([token]) if is_special else piece.replace(_SPACE, " ")).encode()

        return [surface(token, piece) for token, piece in enumerate(self.pieces)]


def _stand_for_bytes(pieces: Sequence[str]) -> bool:
    """Latvian and Hausa use the same letters, but their pieces are not all parts of valid UTF-8."""
    if not _BYTE_OF_LETTER.keys() >= set("".join(pieces)):
        return False
    spelled = list(map(_bytes_of, pieces))
    return any(map(_START_OF_A_CHARACTER.search, spelled)) and not any(map(_STRAY_BYTE.search, spelled))


def _bytes_of(piece: str) -> bytes:
    return bytes(map(_BYTE_OF_LETTER.__getitem__, piece))


def _as_letters(text: str) -> str:
    """In capitals, as those recipes train."""
    spaced = " ".join(re.sub(_CJK, r" \g<0> ", text.upper()).split())
    return "".join(_LETTER_OF_BYTE[byte] for byte in spaced.encode(errors="replace"))
