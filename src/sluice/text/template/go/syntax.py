"""Parses a Go template. Named templates are left out of the language, as chat templates have none."""

import ast
import json
import re
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

_STRING = r""""(?:[^"\\\n]|\\.)*"|`[^`]*`"""
_ACTION = re.compile(
    rf"\{{\{{(?P<left>-\s)?\s*+(?:/\*.*?\*/|(?P<words>(?:{_STRING}|[^\"`])*?))(?P<right>\s-)?\}}\}}",
    re.DOTALL,
)
_WORD = re.compile(rf"{_STRING}|:=|\)(?:\.\w+)*|[-$.\w]+|\S")
_PATH = re.compile(r"(\$\w*)?(\.\w+)*|\.")
_CONSTANTS = {"true": True, "false": False, "nil": None}
_SPACE = " \t\r\n"


class Constant(NamedTuple):
    value: Any


class Lookup(NamedTuple):
    start: "str | Pipeline"  # a variable, "." or a pipeline in parentheses
    fields: list[str]


@dataclass(frozen=True)
class Pipeline:
    """Each command is an operand, or a function's name and its operands. Its value is passed to the next."""

    commands: list[list[Constant | Lookup | str]]
    variables: list[str]  # those that take the result
    declares: bool


@dataclass(frozen=True)
class Block:
    keyword: str  # if, with, range, break or continue
    pipeline: Pipeline
    body: "list[Node]"
    otherwise: "list[Node]"


Node = str | Pipeline | Block
Words = deque[str]


def parse(source: str) -> list[Node]:
    """Raise ValueError if the template is not valid."""
    pieces: deque[str | Words] = deque()
    at, trims = 0, False
    while (start := source.find("{{", at)) >= 0:
        if not (action := _ACTION.match(source, start)):
            raise ValueError("an action is not closed")
        text = source[at:start].lstrip(_SPACE * trims)
        pieces.append(text.rstrip(_SPACE) if action["left"] else text)
        if action["words"] is not None:
            pieces.append(deque(_WORD.findall(action["words"])))
        at, trims = action.end(), bool(action["right"])
    pieces.append(source[at:].lstrip(_SPACE * trims))
    nodes, closing = _nodes(pieces)
    if closing:
        raise ValueError(f"{closing[0]} closes nothing")
    return nodes


def _nodes(pieces: deque[str | Words]) -> tuple[list[Node], Words]:
    """Parse up to an `else` or an `end`, and return that action too."""
    nodes: list[Node] = []
    while pieces:
        piece = pieces.popleft()
        if isinstance(piece, str):
            nodes += [piece] if piece else []
        elif not piece:
            raise ValueError("an action is empty")
        elif piece[0] in ("else", "end"):
            return nodes, piece
        elif piece[0] in ("break", "continue"):
            nodes.append(Block(piece[0], Pipeline([], [], False), [], []))
        else:
            nodes.append(_block(piece, pieces) if piece[0] in ("if", "with", "range") else _whole(piece))
    return nodes, deque()


def _block(words: Words, pieces: deque[str | Words]) -> Block:
    keyword, pipeline = words.popleft(), _whole(words)
    (body, closing), otherwise = _nodes(pieces), list[Node]()
    if closing and closing[0] == "else":
        closing.popleft()
        if closing:  # `else if` and `else with` share the block's `end`.
            return Block(keyword, pipeline, body, [_block(closing, pieces)])
        otherwise, closing = _nodes(pieces)
    if list(closing) != ["end"] or keyword not in ("if", "with", "range"):
        raise ValueError(f"{keyword} has no end")
    return Block(keyword, pipeline, body, otherwise)


def _whole(words: Words) -> Pipeline:
    pipeline = _pipeline(words)
    if words:
        raise ValueError("a parenthesis closes nothing")
    return pipeline


def _pipeline(words: Words) -> Pipeline:
    variables, sign = [], ""
    match list(words)[:4]:
        case [first, ":=" | "=" as sign, *_]:
            variables = [first]
        case [first, ",", second, ":=" | "=" as sign]:
            variables = [first, second]
    for _ in range(2 * len(variables)):
        words.popleft()
    commands: list[list[Constant | Lookup | str]] = [[]]
    while words and not words[0].startswith(")"):
        if (word := words.popleft()) == "|":
            commands.append([])
        else:
            commands[-1].append(_operand(word, words))
    if not all(commands):
        raise ValueError("a command is empty")
    return Pipeline(commands, variables, sign == ":=")


def _operand(word: str, words: Words) -> Constant | Lookup | str:
    if word == "(":
        inner = _pipeline(words)
        if not words:
            raise ValueError("a parenthesis is not closed")
        return Lookup(inner, words.popleft().split(".")[1:])
    if _PATH.fullmatch(word):
        start, *fields = word.rstrip(".").split(".")
        return Lookup(start or ".", fields)
    if word in _CONSTANTS:
        return Constant(_CONSTANTS[word])
    if word.isidentifier():
        return word
    if word.startswith("`"):
        return Constant(word[1:-1])
    try:  # Go's escapes are Python's.
        return Constant(ast.literal_eval(word) if word.startswith('"') else json.loads(word))
    except (SyntaxError, ValueError):
        raise ValueError(f"{word[:40]!r} is not expected") from None
