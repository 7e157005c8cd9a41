"""Turns a method that computes an op into one that records it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

Op = TypeVar("Op", bound=Callable[..., None])


class Recorder:
    def __init__(self, add: Callable[[Callable[[], object]], None]) -> None:
        self._add = add


def recorded(op: Op) -> Op:
    """Make a call of this method add its body to the recording, which runs it on each replay."""

    def record(self: Recorder, *arguments: Any, **keywords: Any) -> None:
        self._add(partial(op, self, *arguments, **keywords))

    return cast(Op, record)
