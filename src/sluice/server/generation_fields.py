"""The fields that OpenAI's two completion routes share, and the engine's options that they stand for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from sluice.server.bodies import Fields, Items
from sluice.server.errors import missing

NO_LIMIT = -1  # for max_tokens and top_k, as clients of llama.cpp and vLLM write it
_ANY_OBJECT = {"type": "object"}


class StreamOptions(Fields):
    include_usage: bool = False


class NamedSchema(Fields):
    definition: dict[str, Any] = Field(_ANY_OBJECT, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp's clients put it

    def required_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.json_schema is not None:
            return self.json_schema.definition
        if self.definition is None and self.type == "json_schema":
            raise missing("response_format.json_schema")
        return _ANY_OBJECT if self.definition is None else self.definition


class CompressionFields(Fields):
    """Sluice's own, in every protocol."""

    compress: bool | None = None
    keep: float | None = None


class EngineFields(CompressionFields):
    """Named as the engine's options are. The engine checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(max_length=20)], Any] | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    grammar: str | None = None


class GenerationFields(EngineFields):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int = Field(1, ge=1)
    stop: Items[str] | str = Field(default_factory=list)
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def options(self) -> dict[str, Any]:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return {name: getattr(self, name) for name in EngineFields.model_fields} | {
            "max_tokens": None if limit == NO_LIMIT else limit,
            "top_k": 0 if self.top_k == NO_LIMIT else self.top_k,
            "stop": [stop for stop in stops if stop] or None,
            "grammar": self.grammar or None,
            "json_schema": self.response_format and self.response_format.required_schema(),
        }
