"""Matches names against exact names, globs and scope prefixes."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from fei.errors import BadArgument, suggest
from fei.graph.naming import user_line


def match(pattern: str, names: Collection[str], argument: str) -> list[str]:
    """The name that equals `pattern` if there is one, and otherwise `match_all`."""
    return [pattern] if isinstance(pattern, str) and pattern in names else match_all(pattern, names, argument)


def match_all(pattern: str, names: Collection[str], argument: str) -> list[str]:
    """The names that equal `pattern`, fit it as a glob, or lie under it as a scope. It is an error if none does."""
    if not isinstance(pattern, str):
        raise BadArgument(f"{argument} takes names or globs, not {pattern!r:.80}.", location=user_line())
    if matches := [x for x in names if x == pattern or fnmatchcase(x, pattern) or x.startswith(f"{pattern}.")]:
        return matches
    raise BadArgument(f"{pattern!r} in {argument} matches nothing. {suggest(pattern, names)}", location=user_line())
