"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Iterable, Iterator, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def stream_text(decode: Callable[[list[int]], str], tokens: Iterable[int], context: Sequence[int]) -> Iterator[str]:
    """The text that `tokens` add to that of `context`, in pieces that hold only whole characters.

    Each token is decoded together with those of the previous piece, since a tokenizer may drop the leading space of
    the first token that it decodes.
    """
    shown, pending = list(context), list[int]()
    before, piece = decode(shown), ""
    for token in tokens:
        pending.append(token)
        piece = decode(shown + pending)[len(before) :]
        if piece and not piece.endswith(_INCOMPLETE):
            yield piece
            shown, pending = pending, []
            before, piece = decode(shown), ""
    if piece:
        yield piece
