"""The one rule for how a text becomes words, in a row and in a query.

`unicodedata` normalises, the `regex` package knows Unicode's letters and scripts, and Snowball stems.
"""

import functools
import unicodedata
from collections.abc import Callable, Iterable

from tilemul._contract.errors import InvalidRequestError

_SCRIPTS = r"\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Line_Break=Complex_Context}"
_SPACED = rf"[0-9a-z[[^\x00-\x7f]&&[\p{{L}}\p{{M}}\p{{N}}]--[{_SCRIPTS}]]]"  # ASCII is decided first
_UNSPACED = rf"(?:[[^\x00-\x7f]&&[\p{{L}}\p{{N}}]&&[{_SCRIPTS}]]\p{{M}}*+)"
_STEP = rf"{_SPACED}++|{_UNSPACED}(?:{_UNSPACED}(?!{_UNSPACED}))?"  # pairs overlap
_WORD = rf"(?V1)(?=({_SPACED}++|{_UNSPACED}{{1,2}}))(?:{_STEP})"


@functools.cache
def _splitter() -> Callable[[str], list[str]]:
    import regex  # few programs need it

    split: Callable[[str], list[str]] = regex.compile(_WORD).findall
    return split


def check_language(language: str) -> None:
    import Stemmer

    if language not in (known := Stemmer.algorithms()):
        raise InvalidRequestError(f"there is no language {language[:40]!r}; use one of {', '.join(known)}")


def words_of(texts: Iterable[str], language: str | None) -> list[list[str]]:
    """Each text's words, in order: normalised, case-folded, and stemmed if there is a language."""
    split, normalize = _splitter(), unicodedata.normalize
    words = [split(normalize("NFKC", normalize("NFKC", text).casefold())) for text in texts]
    if language is None:
        return words
    import Stemmer

    return list(map(Stemmer.Stemmer(language).stemWords, words))  # no two threads may share one
