"""Validates a request to /api/chat or /api/generate, and turns it into a job."""

import re
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from sluice.errors import InputError
from sluice.kernels.scores import MAX_TOP
from sluice.server.attachments import refuse_attached
from sluice.server.errors import ApiError, unsupported
from sluice.server.fields.form import ANY_OBJECT
from sluice.server.fields.generation import EngineFields
from sluice.server.fields.template import TemplateFields
from sluice.server.http.bodies import Items
from sluice.server.jobs import Job
from sluice.server.ollama.context import unpack
from sluice.server.ollama.messages import Message, Tool, conversation
from sluice.server.ollama.truncation import TruncatingJob
from sluice.text.template.capabilities import EFFORTS
from sluice.util.arguments import parse_duration

_BARE_TEMPLATE = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")  # Editors send it to mean `raw`.


def _whole_floats_as_ints(options: Any) -> Any:
    """Apps that keep every setting as a float send 40.0 for an integer."""
    if not isinstance(options, dict):
        raise ValueError("give an object")
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in options.items()
    }


def _effort(think: Any) -> Any:
    if isinstance(think, bool) or (isinstance(think, str) and think.lower() in EFFORTS):
        return think
    raise ValueError(f"give true, false or one of {', '.join(EFFORTS)}")


def _schema(form: Any) -> Any:
    if not isinstance(form, dict) and form not in ("", "json"):
        raise ValueError('give "json" or a JSON schema')
    return form if isinstance(form, dict) else ANY_OBJECT if form else None


def _seconds(keep_alive: Any) -> float:
    try:
        return parse_duration("keep_alive", keep_alive)
    except InputError as error:
        raise ValueError(str(error).rpartition("; ")[2]) from None


KeepAlive = Annotated[float | None, BeforeValidator(_seconds)]


class Options(EngineFields):
    """Those that only tune Ollama's runtime, such as `num_gpu`, are not listed, and so are ignored."""

    num_predict: int = 0
    num_ctx: int = 0
    stop: Items[str] | str = Field(default_factory=list)

    def for_engine(self, schema: dict[str, Any] | None) -> dict[str, Any]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        limit = self.num_predict if self.num_predict > 0 else None
        return self.engine_options(limit, schema) | {"stop": [stop for stop in stops if stop] or None}


class Asked(TemplateFields):
    """The fields that both routes have."""

    model: str = ""
    stream: bool = True
    options: Annotated[Options, BeforeValidator(_whole_floats_as_ints)] = Field(default_factory=Options)
    format: Annotated[dict[str, Any] | None, BeforeValidator(_schema)] = None
    think: Annotated[bool | str | None, BeforeValidator(_effort)] = None
    keep_alive: KeepAlive = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP)

    @abstractmethod
    def job(self, longest_context: Callable[[], int]) -> Job | None:
        """Returns None for an empty request, which only loads or unloads the model."""

    def _options(self) -> dict[str, Any]:
        return self.options.for_engine(self.format) | {
            "logprobs": self.top_logprobs if self.logprobs else None
        }

    def _chat_job(
        self, messages: list[Message], tools: list[Tool], longest: Callable[[], int], images_param: str
    ) -> Job:
        """As in Ollama, the reply continues a final message of the assistant."""
        turns = conversation(messages)
        if not tools and not any(message.role == "tool" for message in messages):
            refuse_attached(turns, messages[-1].attached, images_param)
        last = turns[-1] if turns else {}
        continues = last.get("role") == "assistant" and "tool_calls" not in last
        effort = {True: "on", False: "none"}[self.think] if isinstance(self.think, bool) else self.think
        options = self._options() | self.template_options(effort, continues=continues)
        options["tools"] = [tool.as_dict() for tool in tools] or None
        if not self.truncate:
            return Job(options, turns, keep_alive=self.keep_alive)
        wanted = self.options.num_ctx
        return TruncatingJob(
            options,
            turns,
            keep_alive=self.keep_alive,
            asked_context=lambda: wanted and min(wanted, longest()),
        )


class Chat(Asked):
    messages: Items[Message] = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)

    def job(self, longest_context: Callable[[], int]) -> Job | None:
        if not self.messages:
            return None
        param = f"messages[{len(self.messages) - 1}].images"
        return self._chat_job(self.messages, self.tools, longest_context, param)


class Generate(Asked):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    template: str = ""
    suffix: str = ""
    images: Items[str] = Field(default_factory=list)
    context: Items[int] = Field(default_factory=list)

    @property
    def is_raw(self) -> bool:
        """Whether the prompt goes through no chat template."""
        return self.raw or bool(self.template or self.suffix)

    @cached_property
    def messages(self) -> list[Message]:
        """The conversation of `context`, then the prompt. A new system prompt replaces the earlier one."""
        earlier = unpack(self.context)
        if self.system:
            others = [message for message in earlier if message.role != "system"]
            earlier = [Message(role="system", content=self.system), *others]
        return [*earlier, Message(role="user", content=self.prompt, images=self.images)]

    def job(self, longest_context: Callable[[], int]) -> Job | None:
        if self.template and not _BARE_TEMPLATE.fullmatch(self.template):
            raise unsupported("template", "a Go template", "write the whole prompt yourself, and set raw")
        if self.is_raw and not self.suffix and (self.system or self.context):
            message = "a raw prompt cannot have a system prompt or a context; write them in the prompt"
            raise ApiError(400, message, "invalid_value", "raw")
        if self.is_raw and self.images:
            raise unsupported("images", "an image in a raw prompt", "leave out raw, template and suffix")
        if not (self.prompt or self.suffix or self.images):
            return None
        if self.is_raw:
            options = self._options() | ({"suffix": self.suffix} if self.suffix else {})
            return Job(options, prompts=[self.prompt], keep_alive=self.keep_alive)
        return self._chat_job(self.messages, [], longest_context, "images")
