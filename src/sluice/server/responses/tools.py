"""Turns a request's tools into plain functions, which are the only tools that chat templates know."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from sluice.server.attachments import joined
from sluice.server.errors import ApiError
from sluice.server.http.bodies import Fields, Items
from sluice.server.transcript import function_choice, function_tool

CUSTOM_ARGUMENT = "input"


class Function(Fields):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class Custom(Fields):
    """A tool that takes free text. The model sees a function of one string."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: InputFormat = InputFormat(type="text")


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Annotated[Function | Custom, Field(discriminator="type")]]


class BuiltIn(Fields):
    """A tool that only OpenAI can run or describe. Agents send some unasked, so they are just dropped."""

    type: Literal[
        "apply_patch", "clock", "code_interpreter", "computer", "computer_use_preview", "file_search",
        "image_generation", "local_shell", "mcp", "programmatic_tool_calling", "shell", "tool_search",
        "video_read", "web_search", "web_search_2025_08_26", "web_search_preview",
        "web_search_preview_2025_03_11",
    ]  # fmt: skip


Tool = Annotated[Function | Custom | Namespace | BuiltIn, Field(discriminator="type")]


class Named(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Allowed(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Annotated[Named | BuiltIn, Field(discriminator="type")]]


ToolChoice = Literal["auto", "none", "required"] | Annotated[Named | Allowed, Field(discriminator="type")]


class Reference(Fields):
    """Names a function, a custom tool or a namespace. A reference to a built-in tool changes nothing."""

    type: str
    name: str = ""
    namespace: str | None = None


class Entry(Fields):
    definition: Tool | None = None
    reference: Reference | None = None


class ToolUpdate(Fields):
    replace: Items[Entry] | None = None
    add: Items[Entry] = Field(default_factory=list)
    remove: Items[Reference] = Field(default_factory=list)


@dataclass(frozen=True)
class Offer:
    tool: Function | Custom
    namespace: str | None = None


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _offers(tools: list[Tool]) -> dict[str, Offer]:
    """Returns the tools, keyed by the names that the model knows them by."""
    listed = [Offer(tool) for tool in tools if isinstance(tool, Function | Custom)]
    listed += [
        Offer(tool, group.name) for group in tools if isinstance(group, Namespace) for tool in group.tools
    ]
    found: dict[str, Offer] = {}
    for offer in listed:
        name = flat_name(offer.namespace, offer.tool.name)
        if found.setdefault(name, offer) is not offer:
            raise ApiError(400, f"two tools are named {name!r:.80}; rename one", "invalid_value", "tools")
    return found


class Toolbox:
    """The tools that are currently available, as the items of a conversation add and remove them."""

    def __init__(self, tools: list[Tool]) -> None:
        self._defined = _offers(tools)
        self._removed: set[str] = set()

    def offered(self) -> dict[str, Offer]:
        return {name: offer for name, offer in self._defined.items() if name not in self._removed}

    def add(self, tools: list[Tool]) -> None:
        added = _offers(tools)
        self._defined |= added
        self._removed.difference_update(added)

    def update(self, change: ToolUpdate) -> None:
        if change.replace is not None:
            self._removed = set(self._defined)
        for reference in change.remove:
            self._removed.update(self._names(reference))
        for entry in (*(change.replace or ()), *change.add):
            if entry.definition is not None:
                self.add([entry.definition])
            elif entry.reference is not None:
                self._removed.difference_update(self._names(entry.reference))

    def _names(self, reference: Reference) -> list[str]:
        if reference.type == "namespace":
            return [name for name, offer in self._defined.items() if offer.namespace == reference.name]
        own = reference.type in ("function", "custom")
        return [flat_name(reference.namespace, reference.name)] if own else []


def tool_options(offered: dict[str, Offer], choice: ToolChoice) -> dict[str, Any]:
    names, chosen = list(offered), choice
    if isinstance(choice, Allowed):
        allowed = {_known(offered, tool) for tool in choice.tools if isinstance(tool, Named)}
        names, chosen = [name for name in offered if name in allowed], choice.mode
    if not names and chosen in ("auto", "none"):
        return {}
    return {
        "tools": [_function(name, offered[name].tool) for name in names],
        "tool_choice": function_choice(_known(offered, chosen)) if isinstance(chosen, Named) else chosen,
    }


def _known(offered: dict[str, Offer], chosen: Named) -> str:
    if (name := flat_name(chosen.namespace, chosen.name)) not in offered:
        message = f"tool_choice names {name!r:.80}, which is not among the tools; add it to them"
        raise ApiError(400, message, "invalid_value", "tool_choice")
    return name


def _function(name: str, tool: Function | Custom) -> dict[str, Any]:
    if isinstance(tool, Function):
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    form = tool.format
    grammar = f"The {CUSTOM_ARGUMENT} follows this {form.syntax} grammar:\n{form.definition}"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
        "required": [CUSTOM_ARGUMENT],
        "additionalProperties": False,
    }
    description = joined([tool.description, grammar if form.definition else ""])
    return function_tool(name, str(description), parameters)
