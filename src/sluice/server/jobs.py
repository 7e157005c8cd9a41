"""The one internal request, which every protocol translates to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sluice import Engine, Generation

MAX_CHOICES = 128
_SEEDS = 2**64


@dataclass(frozen=True)
class Job:
    """A conversation in OpenAI's chat form, or else prompts to continue, each answered `n` times.

    `options` are those of `Engine.stream_chat`. Without `max_tokens`, an answer may fill the context.
    """

    options: Mapping[str, Any]
    messages: Sequence[Mapping[str, Any]] | None = None
    prompts: Sequence[str | list[int]] = ()
    n: int = 1

    @property
    def choices(self) -> int:
        return self.n * (len(self.prompts) or 1)

    def start(self, engine: "Engine") -> list["Generation"]:
        """One generation a choice, a prompt's choices side by side. Slow: call it on a worker thread."""
        rounds: list[list[Generation]] = []
        try:
            for repeat in range(self.n):
                rounds.append(self._start_round(engine, repeat))
        except BaseException:
            for started in rounds:
                for generation in started:
                    generation.cancel()
            raise
        return [generation for of_prompt in zip(*rounds, strict=True) for generation in of_prompt]

    def _start_round(self, engine: "Engine", repeat: int) -> list["Generation"]:
        given = {name: value for name, value in self.options.items() if value is not None}
        options = {"max_tokens": engine.context} | given
        if repeat and "seed" in options:
            options["seed"] = (options["seed"] + repeat) % _SEEDS
        if self.messages is None:
            return engine.stream_batch(self.prompts, **options)
        return [engine.stream_chat(self.messages, **options)]
