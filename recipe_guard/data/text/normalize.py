"""The text normalisation that --normalize-text asks for."""

import unicodedata

_APOSTROPHES = "'\u2019"


def normalize(text: str, case: str) -> str:
    """NFKC, one case, and punctuation turned into spaces, except for an apostrophe inside a word."""
    text = unicodedata.normalize("NFKC", text)
    text = unicodedata.normalize("NFC", text.lower() if case == "lower" else text.upper())
    padded = f" {text} "
    kept = []
    for before, character, after in zip(padded, text, padded[2:], strict=False):
        if character in _APOSTROPHES and before.isalpha() and after.isalpha():
            kept.append("'")
        else:
            kept.append(" " if unicodedata.category(character).startswith("P") else character)
    return " ".join("".join(kept).split())
