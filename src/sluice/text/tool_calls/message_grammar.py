"""Builds Lark grammars for replies that consist of messages with headers.

Only its header tells reasoning from an answer or a call, so these grammars cover the whole reply.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from sluice.text.parsers.headers import ROLE, Headers
from sluice.text.tool_calls.argument_rules import ANY, Rules
from sluice.text.tool_calls.grammar import MAX_CALLS, CallGrammars
from sluice.text.tool_calls.syntaxes import NAME
from sluice.text.tool_calls.tools import Tool

ANSWER = "answer"  # the name under which `answer_or_calls` refers to the answer's own grammar


@dataclass(frozen=True)
class MessageGrammars(CallGrammars):
    headers: Headers
    may_reason: bool  # True if the reply may start with one message of reasoning.

    @cached_property
    def calls(self) -> str:
        rules = Rules(self.controls)
        return self._reply(rules, self._calls(rules, self.tools.values()))

    @cached_property
    def text_and_calls(self) -> str:
        rules = Rules(self.controls)
        turns = [f"{self._any_of(rules, self.headers.answers)} {ANY}?"]
        if self.tools:
            aside = self._message(rules, self.headers.aside)
            turns.append(f"({aside})? {self._calls(rules, self._only_strict)}")
        return self._reply(rules, *turns)

    @cached_property
    def answer_or_calls(self) -> str:
        """Return the grammar of a reply whose answer, unless it calls tools, obeys the grammar ANSWER."""
        rules = Rules(self.controls)
        calls = [self._calls(rules, self.tools.values())] if self.tools else []
        return self._reply(rules, f"{self._any_of(rules, self.headers.answers)} @{ANSWER}", *calls)

    def _reply(self, rules: Rules, *turns: str) -> str:
        reasoning = f"({self._message(rules, self.headers.reasoning)})?" if self.may_reason else ""
        return rules.grammar(f"{reasoning} ({' | '.join(turns)})")

    def _message(self, rules: Rules, header: str) -> str:
        """Return the rule for a message of free text, and for the role that opens the next."""
        return f"{rules.spelled(header)} {rules.text_through(self.headers.end)} {rules.spelled(ROLE)}"

    def _calls(self, rules: Rules, tools: Iterable[Tool]) -> str:
        syntax, headers = self.syntax, self.headers
        call = rules.define(
            " | ".join(
                f"{self._any_of(rules, [each.replace(NAME, tool.name) for each in headers.calls])} "
                f"{rules.spelled(syntax.opening + syntax.head(tool.name))} {self._arguments(rules, tool)} "
                f"{rules.spelled(syntax.tail + syntax.closing)}"
                for tool in tools
            )
        )
        more = f"({rules.spelled(headers.end + ROLE)} {call}){{0,{MAX_CALLS - 1}}}"
        return f"{call} {more}" if self.parallel and headers.parallel else call

    def _any_of(self, rules: Rules, texts: Iterable[str]) -> str:
        return f"({' | '.join(map(rules.spelled, texts))})"
