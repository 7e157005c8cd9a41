"""A session with a model that a running server holds."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from sluice.cli import terminal
from sluice.cli.served_model import Served
from sluice.cli.server_client import Client
from sluice.cli.session import Figures, Message, Piece


class ServerSession:
    max_prompt_characters = None  # The server refuses what is too long.

    def __init__(self, name: str, served: Served) -> None:
        self.name, self._served, self._client = name, served, Client(served.server.url)
        self.description = f"the server at {served.server.url}"
        self._context: int | None = None

    @property
    def context(self) -> int:
        if self._context is None:
            self.load()
        assert self._context is not None
        return self._context

    def check(self) -> None:
        self._served.confirm()

    def load(self) -> None:
        self.count({"messages": [{"role": "user", "content": "Hello"}]})

    def check_message(self, message: Message) -> None:
        self.check()
        self.count({"messages": [message]})

    def release(self) -> None:
        """The server unloads the model in its own time."""

    def ask(self, messages: Sequence[Message], options: Mapping[str, Any]) -> "ServerAnswer":
        self.check()
        body = {"model": self._served.name, "messages": messages, **_fields(options)}
        return ServerAnswer(self, self._client, body)

    def count(self, body: Mapping[str, Any]) -> int:
        """Return a prompt's tokens. This loads the model, and learns the context that the load gave it."""
        counted = self._client.call("/tokenize", {**body, "model": self._served.name}, expect="max_model_len")
        self._context = counted["max_model_len"]
        return int(counted["count"])

    def note_setup(self, *, verbose: bool) -> None:
        """The server's log describes the model."""

    def stats(self, rows: Mapping[str, str]) -> str:
        return terminal.table({"Server": f"{self._client.url}; `sluice ps` shows its memory", **rows})


class ServerAnswer:
    """Its times are measured here, so they include the connection and any wait for the model."""

    def __init__(self, session: ServerSession, client: Client, body: dict[str, Any]) -> None:
        self._session, self._body = session, body
        self._started = time.perf_counter()
        self._times: list[float] = []  # of the chunks that held text
        self._usage: dict[str, Any] | None = None
        self._finish_reason = "cancelled"
        self._connection = ExitStack()
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        response = self._connection.enter_context(client.open("/v1/chat/completions", streamed))
        self._kept = int(response.headers.get("x-kept-tokens", 0)) or None
        self._chunks = client.events(response)

    def __iter__(self) -> Iterator[Piece]:
        with self._connection:
            for chunk in self._chunks:
                self._usage = chunk.get("usage") or self._usage
                for choice in chunk.get("choices", ()):
                    self._finish_reason = choice["finish_reason"] or self._finish_reason
                    for key in ("reasoning_content", "content"):
                        if text := choice["delta"].get(key):
                            self._times.append(time.perf_counter())
                            yield Piece(text, key != "content")

    @property
    def tokens_read(self) -> int:
        return self._kept or self._session.count(self._body)

    def end(self) -> Figures | None:
        self._connection.close()
        if (usage := self._usage) is None:  # Only a stream's last chunk has the counts.
            return None
        times, tokens = self._times, usage["completion_tokens"]
        return Figures(
            usage["prompt_tokens"],
            usage.get("kept_tokens"),
            usage["prompt_tokens_details"]["cached_tokens"],
            tokens,
            self._finish_reason,
            times[0] - self._started if times else None,
            (tokens - 1) / (times[-1] - times[0]) if len(times) > 1 else None,
        )


def _fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Spell the engine's options as a request does. There JSON lacks -inf, and a seed of -1 means none."""
    fields = dict(options)
    if (reasoning := fields.pop("reasoning", None)) is not None and fields.get("reasoning_effort") != "none":
        fields["chat_template_kwargs"] = {"enable_thinking": reasoning}
    if biases := fields.pop("logit_bias", None):
        fields["logit_bias"] = {token: False if bias == -math.inf else bias for token, bias in biases.items()}
    if "seed" in fields:
        fields["seed"] %= 2**64
    return fields
