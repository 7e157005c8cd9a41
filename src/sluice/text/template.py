"""One Jinja chat template, and what Sluice has found out about it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from sluice.errors import InputError, SluiceError
from sluice.text.abilities import Abilities, probe
from sluice.text.calls.syntaxes import GENERIC, Syntax
from sluice.text.effort import Variables, known_levels
from sluice.text.tokenizer import Tokenizer

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


class Template:
    """It is compiled and probed on first use, so that a model with a broken template still completes text."""

    def __init__(self, title: str, source: str, roles: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self.title = title  # what errors and warnings call it
        self.reasoning_tags = next((tags for tags in _REASONING_TAGS if any(t in source for t in tags)), None)
        self._source = source
        self._variables = {**roles, "documents": None, "add_generation_prompt": True}
        self._tokenizer = tokenizer

    def render(self, variables: Mapping[str, Any]) -> str:
        return self._compiled({**self._variables, **variables})

    @cached_property
    def abilities(self) -> Abilities:
        return probe(self._printed)

    @property
    def syntax(self) -> Syntax:
        return self.abilities.syntax or GENERIC

    @cached_property
    def effort_levels(self) -> dict[str, Variables]:
        asked = {"messages": [{"role": "user", "content": "probe_user"}], "tools": None}
        return known_levels(self._source, lambda variables: self._printed({**asked, **variables}))

    @cached_property
    def controls(self) -> dict[str, int]:
        """The ids of those of the syntax's tags that are control tokens."""
        controls = {}
        for tag in self.syntax.tags:
            with suppress(InputError):  # the model has no embedding for it
                if (token := self._tokenizer.encode(tag, special=False)[-1]) in self._tokenizer.control_ids:
                    controls[tag] = token
        return controls

    def _printed(self, variables: Mapping[str, Any]) -> str:
        """Returns "" for what the template refuses. A template that does not compile is still an error."""
        compiled = self._compiled
        try:
            return compiled({**self._variables, **variables})
        except SluiceError:
            return ""

    @cached_property
    def _compiled(self) -> Callable[[Mapping[str, Any]], str]:
        from sluice.text.sandbox import compile_template  # Jinja is slow to import

        return compile_template(self._source, self.title)
