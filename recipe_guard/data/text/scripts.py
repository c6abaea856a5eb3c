"""How a text is written: in which case, whether with spaces between words, and so in which units it is counted."""

from collections import Counter
from collections.abc import Iterable

import regex

# For use inside a character class. Line-break class SA is Thai, Lao, Khmer, Myanmar and their kin; CJ adds kana's ー.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Javanese}\p{Balinese}\p{lb=SA}\p{lb=CJ}"
# Below this share of a text's units, such characters are stray names in another language.
NOTABLE_SHARE = 0.05
TAG = r"\[[\w-]+\]|<[\w/-]+>"  # such as [noise] and <UNK>

UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED}]")
_STANDS_ALONE = rf"{UNSPACED}[\p{{P}}&&[\p{{ea=W}}\p{{ea=F}}]]"  # with their full-width punctuation
_UNIT = regex.compile(rf"[{_STANDS_ALONE}]\p{{Inherited}}*|[^{_STANDS_ALONE}\u200b]+", regex.V1)
_BREAK_WITHOUT_SPACE = regex.compile(rf"(?<=[{_STANDS_ALONE}]\p{{Inherited}}*)\n(?=[{_STANDS_ALONE}])", regex.V1)


def join_texts(texts: Iterable[str]) -> str:
    """With a space between two, except within a script without spaces."""
    return str(_BREAK_WITHOUT_SPACE.sub("", "\n".join(filter(None, texts)))).replace("\n", " ")


def split_units(text: str) -> list[str]:
    """Each character of a script without spaces, and each word of any other."""
    words = text.split()
    return words if text.isascii() else [unit for word in words for unit in _UNIT.findall(word)]


def unspaced_share(texts: Iterable[str]) -> float:
    """The share of the units that are characters of a script without spaces."""
    unspaced = total = 0
    for text in texts:
        count = 0 if text.isascii() else len(UNSPACED_CHARACTER.findall(text))
        unspaced += count
        total += len(split_units(text) if count else text.split())
    return unspaced / max(total, 1)


def case_of(texts: Iterable[str | None]) -> str | None:
    upper = lower = 0
    for character, count in Counter(regex.sub(TAG, "", " ".join(filter(None, texts)))).items():
        if character.isupper():
            upper += count
        elif character.islower():
            lower += count
    if upper + lower == 0:
        return None
    return "upper" if upper > 9 * lower else "lower" if lower > 100 * upper else "mixed"
