"""Builds Lark grammars, in llguidance's dialect, for replies that hold tool calls."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sluice.text.tool_calls.argument_rules import ANY, ArgumentRules, Rules, literal
from sluice.text.tool_calls.syntaxes import NAME, SHORT_ID, TAG, Element, Syntax, marks, numbered_id
from sluice.text.tool_calls.tools import Tool

MAX_CALLS = 32  # A weak model repeats a forced call for as long as it may.

_INDEX = "\0"
_BLANKS = r"/[ \t\r\n]*/"
_NO_NAME = "/[^A-Za-z0-9_]/"
_ID = f"/[A-Za-z0-9]{{{SHORT_ID}}}/"


@dataclass(frozen=True)
class CallGrammars:
    """The grammars of one reply. Most replies need none, so each is written when it is first asked for."""

    syntax: Syntax
    tools: Mapping[str, Tool]
    parallel: bool
    controls: Mapping[str, int]  # the id of each tag that is a control token
    grammar_schema: Callable[[Any], Any]

    @cached_property
    def calls(self) -> str:
        """Return the grammar of a reply that consists of calls, each of which obeys its schema."""
        syntax = self.syntax
        if syntax.bare:
            return self._bare_call()
        rules = Rules(self.controls)
        named = self._named(rules, self.tools.values())
        openings = " | ".join(rules.spelled(opening + self._lead) for opening in self._openings)
        return rules.grammar(f"({openings}) {named} {self._rest(rules, named)}")

    @cached_property
    def text_and_calls(self) -> str:
        """Return the grammar of free text, in which each call to a strict tool obeys its schema."""
        syntax, rules = self.syntax, Rules(self.controls)
        if syntax.bare:
            return self._text_or_bare_call(rules)
        named = self._named(rules, self._only_strict)
        starts = " | ".join(self._text_before(opening + self._lead, rules) for opening in self._openings)
        rest = self._rest(rules, named) if syntax.closing else ""
        mention = f"| {_NO_NAME}" if syntax.name_follows_tag else ""
        return rules.grammar(f"(({starts}) ({named} {rest} {mention}))* {ANY}")

    @property
    def _only_strict(self) -> list[Tool]:
        """Return the tools, of which only the strict ones keep their schemas."""
        return [tool if tool.strict else Tool(tool.name, {}) for tool in self.tools.values()]

    @property
    def _openings(self) -> list[str]:
        opening, other = self.syntax.opening, self.syntax.other_opener
        return [opening, TAG.sub(other, opening, count=1)] if other else [opening]

    @property
    def _lead(self) -> str:
        """Return the text that comes before the name in every call."""
        return self.syntax.head(NAME).partition(NAME)[0]

    def _rest(self, rules: Rules, named: str) -> str:
        """Return the rule for all that follows the first call."""
        more = f"({rules.spelled(self.syntax.between + self._lead)} {named}){{0,{MAX_CALLS - 1}}}"
        return f"{more if self.parallel else ''} {rules.spelled(self.syntax.closing)}"

    def _named(self, rules: Rules, tools: Iterable[Tool]) -> str:
        """Return the rule for one call, from its name to its end."""
        syntax, calls = self.syntax, []
        after_name = rules.spelled(syntax.head(NAME).partition(NAME)[2])
        if syntax.id_tag:
            after_name = f"({rules.spelled(syntax.id_tag)} {_ID})? {after_name}"
        for tool in tools:
            name = numbered_id(tool.name, _INDEX) if syntax.numbered else tool.name
            written = " /[0-9]{1,4}/ ".join(map(literal, name.split(_INDEX)))
            calls.append(f"{written} {after_name} {self._arguments(rules, tool)}")
        key = literal(f', "{syntax.id_key}": "')
        label = rf'({key} {_ID} "\"")?' if syntax.id_key else ""
        return rules.define(f"({' | '.join(calls)}) {label} {rules.spelled(syntax.tail)}")

    def _arguments(self, rules: Rules, tool: Tool) -> str:
        body, notation = self.syntax.body, self.syntax.notation
        writer = (notation.rules if notation else ArgumentRules)(rules, tool, self.grammar_schema)
        return writer.as_elements(body) if isinstance(body, Element) else writer.as_json()

    def _text_before(self, start: str, rules: Rules) -> str:
        """Return the rule for free text and then `start`. Text may mention a tag without becoming a call."""
        first, *later = marks(start)
        if first in self.controls:
            return f"{ANY}? {rules.spelled(start)}"
        if isinstance(self.syntax.body, Element):  # Models leave out any tag before the last one.
            return rules.define(f"{ANY} {literal(marks(start)[-1])}", lazy=True)
        signs = [first]
        if later and later[0] not in self.controls:
            signs.append(later[0] if TAG.fullmatch(later[0]) else later[0][0])
        found = re.match(r"\s*".join(map(re.escape, signs)), start)
        assert found is not None
        trigger = rules.define(f"{ANY} {f' {_BLANKS} '.join(map(literal, signs))}", lazy=True)
        return f"{trigger} {rules.spelled(start[found.end() :])}"

    def _bare_call(self) -> str:
        """Return the grammar of one bare call, with the lexemes of a JSON answer that starts in the same way.

        llguidance keeps both alternatives open only if their lexemes are equal.
        """
        rules, key = Rules(self.controls), literal(f'"{self.syntax.arguments_key}"')
        calls = " | ".join(
            rf'"\"{name}\"" "," " "? {key} ":" " "? {self._arguments(rules, tool)}'
            for name, tool in self.tools.items()
        )
        return rules.grammar(rf'"{{" "\"name\"" ":" " "? ({calls}) "}}"')

    def _text_or_bare_call(self, rules: Rules) -> str:
        """A reply that opens with a strict tool's name in the usual envelope must go on as a call."""
        strict = [tool for tool in self.tools.values() if tool.strict]
        words = ("{", '"name"', ":")
        lead = rules.define(" ".join(f"{_BLANKS} {literal(word)}" for word in words) + f" {_BLANKS}", "LEAD")
        key, names = literal(f', "{self.syntax.arguments_key}": '), [literal(f'"{t.name}"') for t in strict]
        calls = " | ".join(
            f"{rules.define(f'{lead} {name}', 'HEAD')} {key} {self._arguments(rules, tool)}"
            for name, tool in zip(names, strict, strict=True)
        )
        text = rules.define(f"{ANY} & ~({lead} ({' | '.join(names)}) {ANY})", "TEXT")
        return rules.grammar(f'{rules.spelled(self.syntax.other_opener)}? ({calls}) "}}" | {text}')
