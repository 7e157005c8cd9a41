"""Defines the content blocks of a Messages request, and turns them into a conversation."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from sluice.server.anthropic.tools import ToolChange
from sluice.server.attachments import Piece, attachment, image, joined, record_text
from sluice.server.http.bodies import Fields, Items
from sluice.server.transcript import Transcript

# Claude Code starts its system prompt with this line, which varies and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Text(Fields):
    type: Literal["text"]
    text: str

    def piece(self) -> Piece:
        return self.text


class Attachment(Fields):
    type: Literal["image", "container_upload"]
    source: Any = None

    def piece(self) -> Piece:
        return image(self.source) if self.type == "image" else attachment(self.type)


class DocumentSource(Fields):
    type: str
    data: str = ""
    content: str | Items[Annotated[Text | Attachment, Field(discriminator="type")]] = ""


class Document(Fields):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    def piece(self) -> Piece:
        if self.source.type not in ("text", "content"):
            return attachment(self.type)
        return joined([self.title, self.context, self.source.data, *pieces(self.source.content)])


class SearchResult(Fields):
    type: Literal["search_result"]
    source: str
    title: str
    content: Items[Text]

    def piece(self) -> Piece:
        return joined([f"{self.title} ({self.source})", *pieces(self.content)])


class ToolReference(Fields):
    """A tool that a tool search found. The model sees deferred tools along with all the others."""

    type: Literal["tool_reference"]
    tool_name: str

    def piece(self) -> Piece:
        return f"You can now call the tool {self.tool_name}."


class BrowserState(Fields):
    type: Literal["browser_state"]
    tabs: Any = None
    state_changes: Any = None

    def piece(self) -> Piece:
        return record_text(dict(self))


Content = Text | Attachment | Document | SearchResult | ToolReference | BrowserState


class Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class Result(Fields):
    tool_use_id: str
    content: str | Items[Annotated[Content, Field(discriminator="type")]] = ""
    is_error: bool = False


class ToolResult(Result):
    type: Literal["tool_result"]


class McpResult(Result):
    type: Literal["mcp_tool_result"]


class BuiltInResult(Fields):
    """The result of a tool that Anthropic's servers ran, in a conversation that began there."""

    type: Literal[
        "advisor_tool_result", "bash_code_execution_tool_result", "code_execution_tool_result",
        "text_editor_code_execution_tool_result", "tool_search_tool_result", "web_fetch_tool_result",
        "web_search_tool_result",
    ]  # fmt: skip
    tool_use_id: str
    content: Any = ""


class Compaction(Fields):
    """A summary that replaces all messages before it. Without `content`, the attempt had failed."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: Items[ToolChange] = Field(default_factory=list)


class Bookkeeping(Fields):
    """A block that records what Anthropic's servers did. The model does not see it."""

    type: Literal["fallback", "mcp_tool_listing"]


class UserMessage(Fields):
    role: Literal["user"]
    content: str | Items[Annotated[Content | ToolResult | Compaction, Field(discriminator="type")]] = Field(
        min_length=1
    )


_AssistantBlock = Content | Thinking | ToolUse | McpResult | BuiltInResult | Compaction | Bookkeeping


class AssistantMessage(Fields):
    role: Literal["assistant"]
    content: str | Items[Annotated[_AssistantBlock, Field(discriminator="type")]]


class Effort(Fields):
    effort: str | None = None


class SystemMessage(Fields):
    role: Literal["system"]
    content: str | Items[Annotated[Text | ToolChange, Field(discriminator="type")]] = ""
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort = Effort()


InputMessage = Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]


def pieces(content: str | list[Any]) -> list[Piece]:
    """Returns one piece for each block, which is empty if the block is not content."""
    if isinstance(content, str):
        return [content]
    return [block.piece() if isinstance(block, Content) else "" for block in content]


def blocks(message: InputMessage) -> list[Any]:
    return [Text(type="text", text=message.content)] if isinstance(message.content, str) else message.content


def conversation(system: str | list[Text], messages: list[InputMessage]) -> list[dict[str, Any]]:
    opening = joined(_BILLING_LINE.sub("", str(text)) for text in pieces(system))
    last_question = max((at for at, each in enumerate(messages) if each.role == "user"), default=0)
    transcript = _opened(opening)
    for at, message in enumerate(messages):
        if message.role == "system" and message.clear_at != "never" and at < last_question:
            continue
        for block in blocks(message):
            if isinstance(block, Compaction) and block.content:
                transcript = _opened(opening)
                transcript.add_text("user", f"A summary of the conversation so far:\n{block.content}")
            elif message.role != "system" or (isinstance(block, Text) and block.text):
                _add_block(transcript, message.role, block)
    turns = transcript.messages()
    return turns[:-1] if turns[-1:] == [{"role": "assistant", "content": ""}] else turns


def _opened(system: Piece) -> Transcript:
    transcript = Transcript()
    if system:
        transcript.add_text("system", system)
    return transcript


def _add_block(transcript: Transcript, role: str, block: Fields) -> None:
    if isinstance(block, Content):
        transcript.add_text(role, block.piece())
    elif isinstance(block, Thinking):
        transcript.add_reasoning(block.thinking)
    elif isinstance(block, ToolUse):
        transcript.add_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
    elif isinstance(block, Result):
        text = joined(pieces(block.content))
        transcript.add_result(block.tool_use_id, joined(["Error: ", text], "") if block.is_error else text)
    elif isinstance(block, BuiltInResult):
        transcript.add_result(block.tool_use_id, record_text(block.content))
