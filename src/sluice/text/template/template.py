"""One chat template, and what Sluice has found out about it."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from sluice.errors import InputError, SluiceError
from sluice.text.template.capabilities import Capabilities, Variables, known_levels, probe
from sluice.text.template.chat_prompt import ReasoningMarks
from sluice.text.tokenizer.tokenizer import Tokenizer
from sluice.text.tool_calls.syntaxes import GENERIC, Syntax

# A model reasons between the first of these whose key is in its template's source.
_REASONING = {
    "<|channel>thought": ReasoningMarks("<|channel>", "<channel|>", label="thought", recurs=True),
    "<response></response>": ReasoningMarks("<think>", "</think>", answer_tags=("<response>", "</response>")),
    "Here is my thought process:": ReasoningMarks("Here is my thought process:", "Here is my response:"),
    **dict.fromkeys(("<think>", "</think>"), ReasoningMarks("<think>", "</think>")),
    **dict.fromkeys(("[THINK]", "[/THINK]"), ReasoningMarks("[THINK]", "[/THINK]")),
}
_QUESTION = "probe_user"
_ASKED = {"messages": [{"role": "user", "content": _QUESTION}]}


def _with_parts(variables: Mapping[str, Any]) -> dict[str, Any]:
    messages = [
        {**each, "content": [{"type": "text", "text": each["content"]}]}
        if isinstance(each.get("content"), str)
        else each
        for each in variables["messages"]
    ]
    return {**variables, "messages": messages}


class Template:
    """A template is compiled and probed on first use, so a model with a broken one still completes text."""

    def __init__(
        self, title: str, source: str, roles: Mapping[str, str], tokenizer: Tokenizer, *, in_go: bool = False
    ) -> None:
        self.title = title  # the template's name in errors and warnings
        self._source, self.in_go = source, in_go
        self._variables = {**roles, "documents": None, "add_generation_prompt": True}
        self._tokenizer = tokenizer
        self._reported: set[str] = set()

    def render(self, variables: Mapping[str, Any]) -> str:
        tools = variables.get("tools") or self._no_tools
        return self._as_written({**self._variables, **variables, "tools": tools})

    def warn(self, problem: str) -> None:
        """Warn that the prompt may not be what the model was trained on. Each problem is reported once."""
        if problem not in self._reported:
            self._reported.add(problem)
            remedy = "if answers are poor, give a better template with --chat-template"
            warnings.warn(f"{problem}; {remedy}", RuntimeWarning, stacklevel=1)

    @cached_property
    def capabilities(self) -> Capabilities:
        return probe(self._printed)

    @property
    def syntax(self) -> Syntax:
        return self.capabilities.syntax or GENERIC

    @cached_property
    def reasoning(self) -> ReasoningMarks | None:
        if headers := self.syntax.headers:
            return ReasoningMarks(headers.reasoning.lstrip(), headers.end, recurs=True, headers=headers)
        return next((marks for sign, marks in _REASONING.items() if sign in self._source), None)

    @cached_property
    def effort_levels(self) -> dict[str, Variables]:
        return known_levels(self._source, lambda variables: self._printed({**_ASKED, **variables}))

    @cached_property
    def controls(self) -> dict[str, int]:
        """Return the id of each tag of the tool-call syntax and the reasoning that is a control token."""
        controls = {}
        for tag in self.syntax.tags.union(self.reasoning.tags if self.reasoning else ()):
            with suppress(InputError):  # The model may have no embedding for the tag.
                if (token := self._tokenizer.encode(tag, special=False)[-1]) in self._tokenizer.control_ids:
                    controls[tag] = token
        return controls

    def _printed(self, variables: Mapping[str, Any]) -> str:
        """Render the template, and return "" if it refuses the variables."""
        try:
            return self.render(variables)
        except SluiceError:
            return ""

    def _as_written(self, variables: Mapping[str, Any]) -> str:
        """Render the template, with each message's text as a part if it prints only parts."""
        return self._compiled(_with_parts(variables) if self._needs_parts else variables)

    @cached_property
    def _needs_parts(self) -> bool:
        def prints(asked: Mapping[str, Any]) -> bool:
            with suppress(SluiceError):
                return _QUESTION in self._compiled({**self._variables, **asked, "tools": []})
            return False

        return not (self.in_go or prints(_ASKED)) and prints(_with_parts(_ASKED))

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        """Return the value for no tools. Most templates expect None, but one meant for tools needs a list."""
        try:
            self._as_written({**self._variables, **_ASKED, "tools": None})
        except SluiceError:
            return []
        return None

    @cached_property
    def _compiled(self) -> Callable[[Mapping[str, Any]], str]:
        from sluice.text.template import sandbox  # Jinja is slow to import.
        from sluice.text.template.go import conversation

        return (conversation if self.in_go else sandbox).compile_template(self._source, self.title)
