"""The internal interface through which `Engine` and the server start requests. It is not public API."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sluice.engine import inputs
from sluice.engine.compression import compression_policy
from sluice.engine.generation import Generation
from sluice.engine.inputs import Message, Prompt
from sluice.engine.loaded import LoadedModel
from sluice.engine.prompts import PreparedPrompt, check_fits, prepare_infill
from sluice.runtime.request import Request
from sluice.text.infill import Gap
from sluice.text.template.chat_prompt import ChatPrompt

if TYPE_CHECKING:
    from sluice.engine.engine import Engine


class Intake:
    """Starts requests in two stages.

    The server prepares a prompt once for all its choices, and learns between the stages whether starting
    will wait for the compression scorer.
    """

    def __init__(self, engine: "Engine", loaded: Callable[[], LoadedModel]) -> None:
        self._engine, self._loaded = engine, loaded

    def check_length(self, tokens: int) -> None:
        """Refuse a prompt of this many tokens if it leaves no room for an answer."""
        check_fits(self._loaded(), tokens, answer_tokens=1)

    def longest_answer(self) -> int:
        """Return the limit that is stored with the model, or else the context."""
        loaded = self._loaded()
        return loaded.stated_options.get("max_tokens", loaded.plan.context)

    def prepare_chat(self, messages: Iterable[Message], options: Mapping[str, Any]) -> PreparedPrompt:
        return inputs.prepare_chat(self._loaded(), messages, options)

    def prepare_prompts(self, prompts: Iterable[Prompt], options: Mapping[str, Any]) -> list[PreparedPrompt]:
        loaded, given = self._loaded(), inputs.as_list(prompts, "a list of prompts")
        return [inputs.prepare_prompt(loaded, prompt, options) for prompt in given]

    def prepare_infill(self, gap: Gap, options: Mapping[str, Any]) -> PreparedPrompt:
        """Prepare an editor's prompt, which is cut to fit the context."""
        loaded = self._loaded()
        compression_policy(loaded, {**options, "suffix": gap.suffix})
        return prepare_infill(loaded, gap, options["max_tokens"])

    def start(self, prompts: Sequence[PreparedPrompt], options: Mapping[str, Any]) -> list[Generation]:
        """Start an answer to each prompt, all at once. The prompts are one conversation or raw prompts."""
        if not prompts:
            return []
        requests = [inputs.make_request(prompt, options) for prompt in prompts]
        return submit(self._engine, prompts[0].loaded, requests, prompts[0].encoded().chat)


def intake_of(engine: "Engine") -> Intake:
    return engine._intake


def submit(
    engine: "Engine", loaded: LoadedModel, requests: list[Request], chat: ChatPrompt | None = None
) -> list[Generation]:
    generations = [
        Generation(request, loaded.tokenizer, loaded.loop, engine, chat, drafted=bool(loaded.draft))
        for request in requests
    ]
    loaded.loop.submit(requests)
    return generations
