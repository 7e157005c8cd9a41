"""The flags that shape an answer: stop strings, schemas, grammars, tools and reasoning."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from sluice.cli.text_input import read_text, typed_text
from sluice.errors import InputError
from sluice.util.arguments import flag, whole
from sluice.util.options import option, options_of, spelling

TOOL_MODES = ("auto", "none", "required")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # `sluice.text` is slow to import.
FORM, REASONING = "Form of the answer", "Reasoning"


@dataclass(frozen=True)
class AnswerForm:
    stop: list[str] | None = option(FORM, "TEXT", "End before this text. May be repeated.")
    json_object: bool = option(FORM, None, "Answer with a JSON object.", default=False)
    json_schema: str | None = option(
        FORM, "FILE", "Answer with JSON of this schema: a file, or the JSON itself."
    )
    regex: str | None = option(FORM, "PATTERN", "Answer with text that matches it.")
    grammar: str | None = option(FORM, "FILE", "Answer in this Lark or GBNF grammar.")
    tools: str | None = option(FORM, "FILE", "A list of tools in OpenAI's form: a file, or the JSON itself.")
    tool_choice: str | None = option(FORM, "CHOICE", "auto, none, required, or the name of the tool to call.")

    def keywords(self, raw: bool) -> dict[str, Any]:
        """Check the values now, as far as that is possible without the model."""
        from sluice.sampling.schemas import check_form

        if self.json_object and self.json_schema is not None:
            raise InputError("--json-object and --json-schema were given together; give one of them")
        if raw and (self.tools, self.tool_choice) != (None, None):
            raise InputError("tools need the chat template, which --raw turns off; leave one of them out")
        options = {
            "stop": self.stop and list(map(typed_text, self.stop)),
            "json_schema": {"type": "object"}
            if self.json_object
            else _json("--json-schema", self.json_schema),
            "regex": self.regex and typed_text(self.regex),
            "grammar": None if self.grammar is None else read_text(self.grammar),
            "tools": _json("--tools", self.tools),
            "tool_choice": _tool_choice(self.tool_choice),
        }
        check_form(options)
        return {name: value for name, value in options.items() if value is not None}


def _effort(name: str, given: object) -> str:
    if (effort := str(given).lower()) not in EFFORTS:
        raise InputError(f"{name} is {given!r:.80}; give one of {', '.join(EFFORTS)}")
    return effort


@dataclass(frozen=True)
class ReasoningOptions:
    """The fields are named as the options of `Engine.chat` are."""

    reasoning: bool | None = option(REASONING, None, "Switch reasoning (the template's default).", flag)
    reasoning_effort: str | None = option(
        REASONING, "LEVEL", f"{', '.join(EFFORTS)}; the template gets the nearest it knows.", _effort
    )
    reasoning_budget: int | None = option(
        REASONING, "N", "End the reasoning after N tokens (no limit).", whole(0)
    )

    def keywords(self, raw: bool = False) -> dict[str, Any]:
        """Check the values now, so that a mistake does not wait for a download and a load."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if raw and given:
            raise InputError(
                "reasoning needs the chat template, which --raw turns off; leave one of them out"
            )
        table = options_of(ReasoningOptions)
        return {name: table[name].check(spelling(name), value) for name, value in given.items()}


def _json(name: str, source: str | None) -> Any:
    if source is None:
        return None
    inline = source.lstrip().startswith(("{", "["))
    try:
        value = json.loads(typed_text(source) if inline else read_text(source))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{name if inline else source} is not valid JSON ({error}); correct it") from None
    if value is None:
        raise InputError(f"{source} holds only null; correct it")
    return value


def _tool_choice(choice: str | None) -> Any:
    if choice is None or choice.lower() in TOOL_MODES:
        return choice and choice.lower()
    return {"type": "function", "function": {"name": choice}}
