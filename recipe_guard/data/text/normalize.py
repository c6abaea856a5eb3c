"""Bringing transcripts to one spelling: always a little, and fully where --normalize-text asks for it."""

import unicodedata
from collections.abc import Iterable

import regex

from recipe_guard.data.text.scripts import TAG, UNSPACED, UNSPACED_CHARACTER

# NFKC is wanted for ligatures, widths and Arabic's presentation forms. These it would misspell or split.
_NOT_TO_FOLD = (
    r"\p{Thai}\p{Lao}\p{Tibetan}\u0587\u3131-\u318e"  # Thai's vowel am and its kin, Armenian's ev, Korean's lone jamo
    r"\p{dt=Super}\p{dt=Sub}\p{dt=Fraction}"  # 1½ would become 11/2
    r"\p{Sk}[\p{P}&&\p{dt=Compat}]"  # a lone accent would become a space and a combining mark
    r"\uff0c"  # the Chinese comma, which never groups a number's digits
)
_TO_FOLD = regex.compile(f"[^{_NOT_TO_FOLD}]+", regex.V1)

_LETTER = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}]]"
_JOINER = r"[\u200c\u200d]"
# Soft hyphens, marks of direction and the like. Mongolian's are spelling.
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}--[\u200c\u200d\p{Mongolian}]]", regex.V1)
# Arabic's stretching stroke, and the marks of tone that Armenian sets on a word's stressed vowel.
_TO_DELETE = regex.compile(r"[\u0640\u055b\u055c\u055e\u055f]")
# Joiners are spelling after a virama, and inside a word of a script that has no case, such as Persian.
_STRAY_JOINER = regex.compile(
    rf"(?<!\p{{Lo}}\p{{M}}*{_JOINER}*){_JOINER}|(?<!\p{{ccc=Virama}}){_JOINER}(?![\p{{Lo}}\p{{M}}])"
)
_IN_A_WORD = rf"(?<=[{_LETTER}\d].)(?={_LETTER})"
# Not one that closes a quotation. U+02BC is a letter in some languages, but an apostrophe in Ukrainian.
_CURLY_APOSTROPHE = regex.compile(
    rf"\u2019{_IN_A_WORD}|\u2019(?<!\u2018.{{0,500}})|\u02bc(?<=\p{{Cyrillic}}.)(?=\p{{Cyrillic}})", regex.V1
)
_TYPED_FOR_APOSTROPHE = regex.compile(rf"[\u2018\u2019\u02bb\u02bc\u2032\u00b4`\u055a]{_IN_A_WORD}", regex.V1)
_HEBREW_QUOTE = regex.compile(r'"(?<=\p{Hebrew}")(?=[\u05d0-\u05ea])')
_SHORT_NOTE = regex.compile(r"\[\s*[^\[\]\s]+(?:\s+[^\[\]\s]+){0,2}\s*\]")

# Punctuation that is part of a word.
SPELLING = "|".join(
    [
        rf"'(?<=[{_LETTER}\d]')(?={_LETTER})",
        r"\u00b7(?<=\p{Latin}.)(?=\p{Latin})",  # Catalan's col·legi
        r"[\u05f3\u05f4](?<=\p{Hebrew}.)",  # geresh and gershayim
        r"[\u0f0b\u0f0c\u104c-\u104f]",  # Tibetan's syllable dot, and Burmese words that Unicode files as punctuation
        r"[.,:/\u066b\u066c](?<=\d.)(?=\d)",  # 3.5 is not 3 5
        TAG,
    ]
)
_PUNCTUATION = regex.compile(rf"(?:{SPELLING})(*SKIP)(*FAIL)|(?:(?!{SPELLING})\p{{P}})+", regex.V1)

_GEORGIAN_CAPITALS = regex.compile(r"[\u1c90-\u1cbf]+")  # for headings only: Georgian has no case
_LEAST_TURKISH_SHARE = 0.05  # of all the letters i; Turkish has about a third without the dot


def normalize(text: str, case: str | None, turkish: bool | None = None) -> str:
    """One case, one form of each letter, and no punctuation but what is part of a word.

    Without a `case`, only what a keyboard or an editor decides is made alike: how accents are stored, the shape of
    an apostrophe, and invisible characters. `turkish` is what `is_turkish` says of the corpus, or else of this text.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    if case is None:
        return " ".join(_CURLY_APOSTROPHE.sub("'", text).split())
    if not text.isascii():
        text = _TO_FOLD.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
        text = _HEBREW_QUOTE.sub("\u05f4", _STRAY_JOINER.sub("", _TO_DELETE.sub("", text)))
    text = drop_punctuation(_TYPED_FOR_APOSTROPHE.sub("'", _SHORT_NOTE.sub(_as_a_tag, text)))
    text = fold_case(text, case, is_turkish([text]) if turkish is None else turkish)
    return " ".join(unicodedata.normalize("NFC", text).split())


def drop_punctuation(text: str) -> str:
    return str(_PUNCTUATION.sub(_gap, text))


def is_turkish(texts: Iterable[str]) -> bool:
    """Whether the letter i keeps or lacks its dot in both cases, as in Turkish and Azerbaijani."""
    text = unicodedata.normalize("NFC", "".join(texts))
    own, shared = (sum(map(text.count, letters)) for letters in ("\u0131\u0130", "iI"))
    return own > _LEAST_TURKISH_SHARE * (own + shared)


def _as_a_tag(note: "regex.Match[str]") -> str:
    """Without its brackets, `[door slams]` would pass for spoken words."""
    return "[" + "_".join(regex.findall(r"[\w-]+", note[0])) + "]"


def _gap(marks: "regex.Match[str]") -> str:
    """Punctuation parts words, except in a script that does not part them."""
    neighbours = marks.string[max(marks.start() - 1, 0) : marks.start()] + marks.string[marks.end() : marks.end() + 1]
    return "" if UNSPACED_CHARACTER.search(neighbours) else " "


def fold_case(text: str, case: str, turkish: bool) -> str:
    if case == "lower":
        # Python would give the dotted capital an i with a second dot.
        return (text.replace("I", "\u0131") if turkish else text).replace("\u0130", "i").lower()
    text = (text.replace("i", "\u0130") if turkish else text).replace("\u1e9e", "ß").upper()
    return _GEORGIAN_CAPITALS.sub(lambda run: run[0].lower(), text)
