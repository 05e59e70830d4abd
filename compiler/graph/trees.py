"""Nested tuples, lists and dicts, such as an op's arguments."""

from collections.abc import Callable, Iterator
from typing import Any

_CONTAINERS = (tuple, list, dict)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, item) for item in tree)
    if isinstance(tree, list):
        return [map_leaves(function, item) for item in tree]
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    waiting = [tree]  # a generator for each level would take several times as long
    while waiting:
        item = waiting.pop()
        if isinstance(item, _CONTAINERS):
            waiting.extend(reversed(item.values() if isinstance(item, dict) else item))
        else:
            yield item
