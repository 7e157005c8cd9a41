"""The flags of `generate` that shape an answer: stop strings, schemas, grammars and tools."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from sluice.cli.text_input import read_text, typed_text
from sluice.errors import InputError
from sluice.sampling.schemas import check_form

TOOL_MODES = ("auto", "none", "required")


def _flag(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(
        name, metavar=metavar, help=help, rich_help_panel="Form of the answer", show_default=False
    )


@dataclass(frozen=True)
class AnswerForm:
    stop: Annotated[list[str] | None, _flag("--stop", "TEXT", "End before this text. May be repeated.")] = (
        None
    )
    json_object: Annotated[bool, _flag("--json-object", None, "Answer with a JSON object.")] = False
    json_schema: Annotated[
        str | None,
        _flag("--json-schema", "FILE", "Answer with JSON of this schema: a file, or the JSON itself."),
    ] = None
    regex: Annotated[str | None, _flag("--regex", "PATTERN", "Answer with text that matches it.")] = None
    grammar: Annotated[str | None, _flag("--grammar", "FILE", "Answer in this Lark or GBNF grammar.")] = None
    tools: Annotated[
        str | None, _flag("--tools", "FILE", "A list of tools in OpenAI's form: a file, or the JSON itself.")
    ] = None
    tool_choice: Annotated[
        str | None, _flag("--tool-choice", "CHOICE", "auto, none, required, or the name of the tool to call.")
    ] = None

    def keywords(self, raw: bool) -> dict[str, Any]:
        """Checked now, as far as they can be without the model."""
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


def _json(flag: str, source: str | None) -> Any:
    if source is None:
        return None
    inline = source.lstrip().startswith(("{", "["))
    try:
        value = json.loads(typed_text(source) if inline else read_text(source))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{flag if inline else source} is not valid JSON ({error}); correct it") from None
    if value is None:
        raise InputError(f"{source} holds only null; correct it")
    return value


def _tool_choice(choice: str | None) -> Any:
    if choice is None or choice.lower() in TOOL_MODES:
        return choice and choice.lower()
    return {"type": "function", "function": {"name": choice}}
