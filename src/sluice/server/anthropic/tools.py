"""Turns a request's tools into plain functions, after applying the changes that its messages make."""

import json
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sluice.server.attachments import joined
from sluice.server.http.bodies import Fields, Items
from sluice.server.transcript import function_choice, function_tool

_SEARCH = "tool_search_tool_"  # This tool finds deferred tools, which the model sees anyway.


class Tool(Fields):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _search_needs_no_schema(cls, given: Any) -> Any:
        searches = isinstance(given, dict) and str(given.get("type")).startswith(_SEARCH)
        return {**given, "input_schema": {}} if searches else given

    @field_validator("type")
    @classmethod
    def _is_not_built_in(cls, kind: str) -> str:
        if kind != "custom" and not kind.startswith(_SEARCH):
            raise ValueError("built-in tools are not supported, so give a name and an input_schema")
        return kind

    def function(self) -> dict[str, Any]:
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        description = str(joined([self.description, *examples]))
        return function_tool(self.name, description, self.input_schema, self.strict)


class ChangedTool(Fields):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: Tool | None = None

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if not (self.name or self.definition):
            raise ValueError("give a name or a definition")
        return self


class ToolChange(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


def tool_options(declared: list[Tool], changes: Iterable[ToolChange], choice: ToolChoice) -> dict[str, Any]:
    tools = list(declared)
    removed: set[str] = set()
    for change in changes:
        name = change.tool.name
        if (defined := change.tool.definition) is not None:
            name = defined.name
            tools = [*(tool for tool in tools if tool.name != name), defined]
        removed = removed | {name} if change.type == "tool_removal" else removed - {name}
    functions = [tool.function() for tool in tools if tool.type == "custom" and tool.name not in removed]
    if not functions and choice.type in ("auto", "none"):
        return {}
    choices = {"any": "required", "tool": function_choice(choice.name)}
    return {
        "tools": functions,
        "tool_choice": choices.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }
