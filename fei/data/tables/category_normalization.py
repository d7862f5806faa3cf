"""Finds spelling variants of one category, such as "North", "north" and "NORTH"."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from fei.data.tables.number_parsing import is_number


def spelling_key(text: str) -> str:
    """Return a key that is equal for texts that differ only in case, spacing or a final period."""
    return text if is_number(text) else " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".").split())


def spelling_variants(texts: Sequence[str]) -> dict[str, str]:
    """Map each less common spelling to the most common one with the same key."""
    by_key: dict[str, str] = {}
    canonical = {
        text: by_key.setdefault(spelling_key(text), text) for text, _ in Counter(filter(None, texts)).most_common()
    }
    return {text: spelling for text, spelling in canonical.items() if text != spelling}


def unify_spellings(texts: Sequence[str]) -> list[str]:
    """Replace each text with its most common spelling."""
    variants = spelling_variants(texts)
    return [variants.get(text, text) for text in texts]
