"""Pytrees: nested tuples, lists, dicts and dataclasses, flattened to leaves and rebuilt."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any


def flatten(tree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves in order, and a function that builds the same structure around other leaves. None is no leaf."""
    leaves: list[Any] = []
    skeleton = _map(tree, lambda leaf: leaves.append(leaf) or len(leaves))  # type: ignore[func-returns-value]

    def rebuild(others: Iterable[Any]) -> Any:
        remaining: Iterator[Any] = iter(others)
        return _map(skeleton, lambda _: next(remaining))

    return leaves, rebuild


def by_path(tree: Any, path: str = "") -> dict[str, Any]:
    """The leaves in order, each under the subscripts that reach it, such as "[0]['h']"."""
    if (parts := _parts(tree)) is None:
        return {} if tree is None else {path: tree}
    return {key: leaf for name, child in parts.items() for key, leaf in by_path(child, f"{path}[{name!r}]").items()}


def structure(tree: Any) -> Hashable:
    """A key that is equal for trees that differ only in their leaves."""
    if (parts := _parts(tree)) is None:
        return tree is None
    return id(type(tree)), tuple((key, structure(child)) for key, child in parts.items())


def _parts(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def _map(tree: Any, change: Callable[[Any], Any]) -> Any:
    if (parts := _parts(tree)) is None:
        return None if tree is None else change(tree)
    changed = {key: _map(child, change) for key, child in parts.items()}
    if isinstance(tree, Mapping):
        return changed
    if isinstance(tree, tuple | list):
        return type(tree)(*changed.values()) if hasattr(tree, "_fields") else type(tree)(changed.values())
    # Not through __init__, whose checks may expect numbers where there are now symbols.
    result = copy.copy(tree)
    for key, value in changed.items():
        object.__setattr__(result, key, value)
    return result
