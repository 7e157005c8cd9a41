"""The internal request to which every protocol is translated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sluice.engine.engine import Engine
from sluice.engine.events import End, Event
from sluice.engine.generation import Generation
from sluice.engine.intake import intake_of
from sluice.engine.prompts import PreparedPrompt
from sluice.server.images import readable
from sluice.server.models.served import ServedModel

MAX_CHOICES = 128
_SEEDS = 2**64

Trimmer = Callable[[list[Event]], list[Event]]


@dataclass(frozen=True)
class Job:
    """A conversation in OpenAI's chat form, or else prompts to continue, each answered `n` times.

    `options` are those of `Engine.stream_chat`. Without `max_tokens`, an answer may fill the context.
    A job that `only_reads` puts its prompt in the prefix cache, and its answer is empty.
    """

    options: Mapping[str, Any]
    messages: Sequence[Mapping[str, Any]] | None = None
    prompts: Sequence[str | list[int]] = ()
    n: int = 1
    only_reads: bool = False
    keep_alive: float | None = None  # the seconds that the model stays loaded afterwards

    @property
    def choices(self) -> int:
        return self.n * (len(self.prompts) or 1)

    def with_defaults(self, served: ServedModel) -> "Job":
        options = served.options(self.options, chat=self.messages is not None)
        return replace(self, options={**self.options, **options})

    def prepare(self, engine: Engine) -> list[PreparedPrompt]:
        """Prepare the prompts that all choices share. Each says whether it needs the compression scorer."""
        if self.messages is None:
            return intake_of(engine).prepare_prompts(self.prompts, self._options(engine, 0))
        return [intake_of(engine).prepare_chat(readable(self.messages, engine), self._options(engine, 0))]

    def start(self, engine: Engine, prepared: Sequence[PreparedPrompt]) -> list[Generation]:
        """Start a generation for each choice, grouped by prompt. This is slow, so use a worker thread."""
        rounds: list[list[Generation]] = []
        try:
            for repeat in range(self.n):
                rounds.append(intake_of(engine).start(prepared, self._options(engine, repeat)))
        except BaseException:
            for started in rounds:
                for generation in started:
                    generation.cancel()
            raise
        return [generation for of_prompt in zip(*rounds, strict=True) for generation in of_prompt]

    def trimmer(self, generation: Generation) -> Trimmer:
        """Return a filter of one choice's events. It may end the choice early, by adding an `End`."""
        return _without_answer if self.only_reads else lambda events: events

    def _options(self, engine: Engine, repeat: int) -> dict[str, Any]:
        given = {name: value for name, value in self.options.items() if value is not None}
        options = {"max_tokens": intake_of(engine).longest_answer()} | given
        if self.only_reads:
            options |= {"max_tokens": 1, "min_tokens": None}  # The run drops this token.
        if repeat and "seed" in options:
            options["seed"] = (options["seed"] + repeat) % _SEEDS
        return options


def _without_answer(events: list[Event]) -> list[Event]:
    return [End("length", 0, error=event.error) for event in events if isinstance(event, End)]
