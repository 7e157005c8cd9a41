"""Runs a parsed Go template on JSON-like data, with Go's functions and those that Ollama adds."""

import json
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from datetime import date, timedelta
from functools import reduce
from itertools import pairwise
from typing import Any

from sluice.text.template.go.syntax import Block, Constant, Lookup, Node, Pipeline
from sluice.text.template.render_limits import Budget

Scope = ChainMap[str, Any]
_TYPESCRIPT = {"integer": "number", "array": "any[]", "object": "Record<string, any>"} | {
    name: name for name in ("string", "number", "boolean", "null")
}


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _text(value: Any) -> str:
    """Ollama's tools and arguments print as JSON. None stands for a field's zero value."""
    return value if isinstance(value, str) else "" if value is None else _json(value)


def _print(*values: Any) -> str:
    gaps = ["", *("" if str in (type(one), type(other)) else " " for one, other in pairwise(values))]
    return "".join(gap + _text(value) for gap, value in zip(gaps, values, strict=False))


def _printf(form: str, *values: Any) -> str:
    rest = list(values)

    def filled(verb: re.Match[str]) -> str:
        return (
            "%" if verb[1] == "%" else {"s": _text, "v": _text, "d": _text, "q": _json}[verb[1]](rest.pop(0))
        )

    return re.sub(r"%(.)", filled, form)


def _item(container: Any, key: Any) -> Any:
    return container.get(key) if isinstance(container, Mapping) else container[key]


def _equal(first: Any, *others: Any) -> bool:
    return any(first == other or (None in (first, other) and not (first or other)) for other in others)


def _typescript(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        return " | ".join(map(_typescript, schema["anyOf"]))
    kinds = schema.get("type") or "any"
    return " | ".join(_TYPESCRIPT.get(kind, "any") for kind in ([kinds] if isinstance(kinds, str) else kinds))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": _equal,
    "ne": lambda first, second: not _equal(first, second),
    "not": operator.not_,
    "len": lambda value: len(value.encode() if isinstance(value, str) else value or ()),
    "index": lambda container, *keys: reduce(_item, keys, container),
    "slice": lambda value, start=0, end=None: value[start:end],
    "print": _print,
    "printf": _printf,
    "println": lambda *values: " ".join(map(_text, values)) + "\n",
    "json": _json,
    "currentDate": lambda *form: date.today().isoformat(),
    "yesterdayDate": lambda *form: (date.today() - timedelta(days=1)).isoformat(),
    "toTypeScriptType": _typescript,
}


def _field(value: Any, name: str) -> Any:
    """The data's keys are Go's fields in lower case. A function in the data is called, as a method."""
    if value is None:
        return None
    found = value.get(name.lower())
    return found() if callable(found) else found


class Execution:
    """Collects the text of one or more runs in `pieces`."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._budget = Budget()

    def run(self, nodes: list[Node], data: Mapping[str, Any]) -> None:
        self._run(nodes, ChainMap({"$": data, ".": data}))

    def _run(self, nodes: list[Node], scope: Scope) -> None:
        for node in nodes:
            if isinstance(node, Block):
                self._block(node, scope.new_child())
            elif isinstance(node, str):
                self.pieces.append(self._budget.output(node))
            elif node.variables:
                _bind(node, scope, self._value(node, scope))
            else:
                self.pieces.append(self._budget.output(_text(self._value(node, scope))))

    def _block(self, block: Block, scope: Scope) -> None:
        if block.keyword in ("break", "continue"):
            raise _Break if block.keyword == "break" else _Continue
        _bind(block.pipeline, scope, value := self._value(block.pipeline, scope))
        if not value:
            self._run(block.otherwise, scope)
        elif block.keyword != "range":
            self._run(block.body, scope.new_child({".": value} if block.keyword == "with" else {}))
        else:
            entries = sorted(value.items()) if isinstance(value, Mapping) else enumerate(value)
            for key, item in self._budget.loop(entries):
                _bind(block.pipeline, scope, key, item)
                try:
                    self._run(block.body, scope.new_child({".": item}))
                except _Continue:
                    continue
                except _Break:
                    break

    def _value(self, pipeline: Pipeline, scope: Scope) -> Any:
        passed: list[Constant] = []
        for first, *rest in pipeline.commands:
            value = self._command(first, [*rest, *passed], scope)
            passed = [Constant(self._budget.value(value))]
        return value

    def _command(self, first: Constant | Lookup | str, operands: list[Any], scope: Scope) -> Any:
        values = (self._command(operand, [], scope) for operand in operands)
        if isinstance(first, Constant):
            return first.value
        if isinstance(first, Lookup):
            start = scope[first.start] if isinstance(first.start, str) else self._value(first.start, scope)
            return reduce(_field, first.fields, start)
        if first not in ("and", "or"):
            return FUNCTIONS[first](*values)
        for value in values:
            if bool(value) == (first == "or"):
                break
        return value


def _bind(pipeline: Pipeline, scope: Scope, *values: Any) -> None:
    """Give the last variable the last value, and so on."""
    for name, value in zip(reversed(pipeline.variables), reversed(values), strict=False):
        owner = scope if pipeline.declares else next((own for own in scope.maps if name in own), scope)
        owner[name] = value
