"""`sluice generate`: one prompt, one answer."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from sluice.cli import report, terminal, tiers
from sluice.cli.answer_options import AnswerForm, ReasoningOptions
from sluice.cli.engine_session import EngineAnswer
from sluice.cli.images import read_image, user_message
from sluice.cli.options import DraftedModelOptions, Images, Json, SamplingOptions, System, Verbose
from sluice.cli.session import Display, Session
from sluice.cli.text_input import (
    STANDARD_INPUT,
    has_input,
    input_is_redirected,
    read_start,
    read_text,
    typed_text,
)
from sluice.errors import ContextError, InputError

if TYPE_CHECKING:
    from sluice import Engine, Generation

SILENT_PIPE = 'Nothing has come from standard input, so it is left out; add "-" to wait for it.'


def generate(
    *,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT] [-]",
            help='The text. Piped input goes before it, and an added "-" waits for that input.',
            show_default=False,
        ),
    ] = None,
    model: DraftedModelOptions,
    sampling: SamplingOptions,
    reasoning: ReasoningOptions,
    form: AnswerForm,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    suffix: Annotated[
        str | None,
        typer.Option(
            "--suffix", metavar="TEXT", help="Fill in the middle, between the prompt and this text."
        ),
    ] = None,
    system: System = None,
    image_files: Images = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Answer one prompt."""
    from sluice.sampling.schemas import FORM_OPTIONS

    prompt = Prompt(arguments or (), "generate", exact=suffix is not None)
    if suffix is not None:
        if system is not None or reasoning.keywords() or (form.tools, form.tool_choice) != (None, None):
            raise InputError("--suffix uses no chat template; leave out --system, tools and reasoning")
        raw = True
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw turns off; leave one of them out")
    if raw and image_files:
        raise InputError("--image needs the chat template; leave out --raw and --suffix")
    images = list(map(read_image, image_files or ()))
    options = sampling.keywords() | reasoning.keywords(raw) | form.keywords(raw)
    options["reuse_prefix"] = model["prompt_cache"] is not None  # Otherwise no later prompt could use it.
    if suffix is not None:
        options["suffix"] = typed_text(suffix)
    formed = bool(options.keys() & {*FORM_OPTIONS, "tools"})
    needs_template = system is not None or "tools" in options or bool(reasoning.keywords() or images)

    with model.load() as engine:
        text = prompt.read(engine)
        if not (raw or engine.has_chat_template or needs_template):
            terminal.note("This model has no chat template, so the prompt is continued as with --raw.")
            raw = True
        before = engine.tiers().traffic
        if raw:
            answer = engine.stream(text, **options)
        else:
            opening = [] if system is None else [("system", typed_text(system))]
            answer = engine.stream_chat([*opening, user_message(text, images)], **options)
        if as_json:
            answer.wait()
            choices = (engine.tiers().traffic - before).choices
            terminal.print_json(report.answer_fields(answer) | tiers.hit_rate_field(choices, engine.device))
        elif formed:
            _print_reply(answer)
        else:
            Display(sys.stdout).show(EngineAnswer(answer))
        report.note_ending(EngineAnswer(answer).end(), engine, summary=verbose or sys.stderr.isatty())
        if verbose:
            report.note_draft(engine)
            report.note_layer_times(engine)


def _print_reply(answer: "Generation") -> None:
    """Print a reply for a program: the content without reasoning, then a JSON line for each tool call."""
    answer.wait()
    reply = answer.reply
    if reply.content or not reply.tool_calls:
        terminal.write(reply.content)
    for call in reply.tool_calls:
        terminal.write(json.dumps(asdict(call), ensure_ascii=False))


class Prompt:
    """The text of the command line, after any text that is piped in.

    It is checked before the model loads, and read afterwards, when it is known how much can fit.
    """

    def __init__(
        self, arguments: Sequence[str], command: str, *, patient: bool = False, exact: bool = False
    ) -> None:
        """If `patient`, a pipe is waited for even without a "-". An `exact` prompt keeps its white space."""
        self._exact = exact
        self._empty = InputError(
            f"the prompt is empty; give some text as PROMPT or pipe it in, and see `sluice {command} --help`"
        )
        texts = [argument for argument in arguments if argument != STANDARD_INPUT]
        if len(texts) > 1:
            raise InputError(
                f"there is a second prompt, {texts[1]!r:.80}; "
                "put -m before a model, and quotes around text with spaces"
            )
        self._typed = typed_text(texts[0]) if texts else ""
        self._expects = STANDARD_INPUT in arguments
        self._waits = self._expects or (patient and input_is_redirected())
        if not (self._typed or (exact and texts)) and self._piped() is False:
            raise self._empty

    def read(self, model: "Engine | Session") -> str:
        if (piped := self._piped()) is None:
            terminal.note(SILENT_PIPE)
        text = _piped_text(model) if piped else ""
        if self._exact:
            return text + self._typed
        text = text.removesuffix("\n")
        if not self._typed:
            if not text:
                raise self._empty
            return text
        if text := text.rstrip():
            return f"{text}\n\n{self._typed}"
        if self._expects:
            terminal.note("Standard input holds no text, so the prompt is answered without it.")
        return self._typed

    def _piped(self) -> bool | None:
        """A parent process may leave a pipe open and never write to it, so only "-" waits for one."""
        return (self._waits or input_is_redirected()) and has_input(wait=self._waits)


def _piped_text(model: "Engine | Session") -> str:
    if (most := model.max_prompt_characters) is None:
        return read_text(STANDARD_INPUT)
    if len(text := read_start(STANDARD_INPUT, most + 1)) > most:
        raise ContextError(
            f"standard input has over {most:,} characters, too many for a context of {model.context}; "
            "shorten it or raise --context"
        )
    return text
