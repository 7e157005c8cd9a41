"""Parses and measures JSON that comes from a user or a model."""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any


def parsed_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def nests_beyond(value: object, depth: int, objects: type = Mapping) -> bool:
    """Tell whether lists and `objects` nest over `depth` deep. `dict` is much quicker to test for."""
    arrays, containers = (list, tuple), (list, tuple, objects)
    level: list[Any] = [[value]]
    for _ in range(depth + 1):
        members = chain.from_iterable(each if isinstance(each, arrays) else each.values() for each in level)
        if not (level := [member for member in members if isinstance(member, containers)]):
            return False
    return True
