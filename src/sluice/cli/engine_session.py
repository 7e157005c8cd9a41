"""A session with a model that this process loads."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from sluice.cli import report, terminal, tiers
from sluice.cli.images import LEFT_OUT, text_of
from sluice.cli.options import load_engine
from sluice.cli.session import Figures, Message, Piece
from sluice.errors import InputError
from sluice.portability.process import await_wakeup
from sluice.util.options import spelling

if TYPE_CHECKING:
    from sluice import Engine, Generation

# These settings suit only the model that they were given with.
DRAFT_SETTINGS = ("draft", "draft_quant", "tree_budget")
MODELS_OWN = ("chat_template", "lora", "mmproj", *DRAFT_SETTINGS)


class EngineSession:
    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name, self._settings = name, settings
        self._loaded: Engine | None = None

    @property
    def description(self) -> str:
        return self._engine.description

    @property
    def context(self) -> int:
        return self._engine.context

    @property
    def max_prompt_characters(self) -> int | None:
        return self._engine.max_prompt_characters

    def check(self) -> None:
        from sluice.checkpoint import open_checkpoint

        open_checkpoint(self.name).close()

    def load(self) -> None:
        if not self._engine.has_chat_template:
            self.release()
            raise InputError(
                f"{self.name} has no chat template; use an instruct model, give one with "
                "--chat-template, or use `sluice generate --raw`"
            )

    def release(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
        self._loaded = None

    def ask(self, messages: Sequence[Message], options: Mapping[str, Any]) -> "EngineAnswer":
        """As on a server, a model that reads only text gets notes for the images of earlier turns."""
        if not self._engine.sees_images:
            messages = [
                *(each | {"content": text_of(each, LEFT_OUT)} for each in messages[:-1]),
                messages[-1],
            ]
        return EngineAnswer(self._engine.stream_chat(messages, **options))

    def check_message(self, message: Message) -> None:
        self._engine.encode_chat([message])

    def note_setup(self, *, verbose: bool) -> None:
        report.note_draft(self._engine)
        if verbose:
            report.note_layer_times(self._engine)

    def stats(self, rows: Mapping[str, str]) -> str:
        engine = self._engine
        usage = engine.tiers()
        rows = {
            "Back end": engine.description,
            **report.draft_row(engine),
            **rows,
            **report.spill_row(engine),
            "Peak memory": report.peak_memory_summary(engine),
            **tiers.weight_rows(usage),
        }
        return terminal.table(rows) + tiers.traffic_section("Since loading", usage.traffic)

    @property
    def _engine(self) -> "Engine":
        if self._loaded is None:
            self._loaded = load_engine(self.name, **self._settings)
        return self._loaded


class EngineAnswer:
    def __init__(self, generation: "Generation") -> None:
        self._generation = generation

    def __iter__(self) -> Iterator[Piece]:
        from sluice.engine.events import End
        from sluice.text.parsers.replies import Content, Reasoning

        wakeups: SimpleQueue[None] = SimpleQueue()
        self._generation.notify(partial(wakeups.put, None))
        while True:
            await_wakeup(wakeups)
            for event in self._generation.poll():
                if isinstance(event, Content | Reasoning):
                    yield Piece(event.text, isinstance(event, Reasoning))
                elif isinstance(event, End):
                    self._generation.wait()
                    return

    @property
    def tokens_read(self) -> int:
        return self._generation.kept_tokens or self._generation.prompt_tokens

    def end(self) -> Figures:
        answer = self._generation
        answer.cancel()
        answer.wait()
        return Figures(
            answer.prompt_tokens,
            answer.kept_tokens,
            answer.cached_tokens,
            len(answer.token_ids),
            answer.finish_reason,
            answer.ttft_s,
            answer.decode_tok_s,
            answer.tokens_per_step,
            report.answer_fields(answer),
        )


def settings_for(name: str, first: str, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the settings for the model `name` in a chat that began with the model `first`."""
    suits_any = str(settings.get("draft")).strip().lower() in ("auto", "none")
    own = [each for each in MODELS_OWN if each in settings and not (suits_any and each in DRAFT_SETTINGS)]
    if name == first or not own:
        return settings
    terminal.note(f"Left out, as given for {first}: {', '.join(map(spelling, own))}.")
    return {each: value for each, value in settings.items() if each not in own}
