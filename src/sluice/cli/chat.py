"""`sluice chat`: a conversation, typed at a terminal or piped in with one line for each turn."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import typer

from sluice.cli import chat_settings, report, terminal
from sluice.cli.answer_options import ReasoningOptions
from sluice.cli.conversation import Conversation
from sluice.cli.engine_session import EngineSession, settings_for
from sluice.cli.images import read_image, text_of, user_message
from sluice.cli.options import DEFAULT_MODEL, DraftedModelOptions, Json, SamplingOptions, System, Verbose
from sluice.cli.saved_chats import SavedChats
from sluice.cli.session import Display, Figures, Session
from sluice.cli.text_input import is_interactive, standard_input_lines, typed_text
from sluice.errors import InputError, SluiceError

EXITS = ("exit", "quit", "/exit", "/quit", "/bye")
COMMAND = re.compile(r"/[\w?!-]+(?!\S)")  # A path such as /usr/bin does not match.
HELP = {
    "/set": "list the settings",
    "/set NAME VALUE": "change one, as in /set temperature 0.2; `default` undoes it",
    "/set system TEXT": "change the system prompt",
    "/set think on|off": "switch reasoning, or give an effort such as low",
    "/image FILE": "attach an image to the next message; `/image clear` takes them all off",
    "/model NAME": "go on with another model",
    "/save FILE": "write the conversation and its settings; /save! replaces any file",
    "/load FILE": "go on with a saved conversation",
    "/stats": "speed of the last answer, context in use, memory and hit rates",
    "/clear": "forget the conversation",
    "/help": "this list",
    "/bye": "leave; so do exit and Ctrl-D",
    "//word": "send a message that starts with /word",
    "Ctrl-C": "stop the answer, or discard the line being typed",
    "Up, Ctrl-R": "recall and search earlier lines",
    "Alt-Enter": "start a new line within a message",
}


def chat(
    model: DraftedModelOptions,
    sampling: SamplingOptions,
    reasoning: ReasoningOptions,
    system: System = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Chat with a model: SmolLM2-360M-Instruct, unless -m names another."""
    if model["model"] is None:
        model["model"] = DEFAULT_MODEL
    conversation = Conversation(system and typed_text(system), sampling.keywords() | reasoning.keywords())
    settings = model.keywords()
    first = settings.pop("model")

    def session_of(name: str) -> Session:
        return EngineSession(name, settings_for(name, first, settings))

    Chat(first, session_of, conversation, as_json=as_json, verbose=verbose).run()


class Chat:
    """Acts on each line that the user gives: a command, or a message to answer."""

    def __init__(
        self,
        model: str,
        session_of: Callable[[str], Session],
        conversation: Conversation,
        *,
        images: Sequence[str] = (),
        as_json: bool = False,
        verbose: bool,
    ) -> None:
        self._session_of, self._session = session_of, session_of(model)
        self._conversation = conversation
        self._images = list(images)  # for the next message
        self._as_json, self._verbose = as_json, verbose
        self._output = sys.stderr if as_json else sys.stdout
        self._interactive = is_interactive()
        self._files = SavedChats()
        self._answers: list[Figures | None] = []

    def run(self) -> None:
        """The chat outlives a failed line, so that it can still be saved. A piped one fails at its end."""
        code = 0
        try:
            self._session.load()
            if self._interactive:
                terminal.note(f"{self._whereabouts} /help lists commands; /bye leaves.")
            if self._interactive or self._verbose:
                self._session.note_setup(verbose=self._verbose)
            for line in self._lines():
                try:
                    self._handle(line)
                except SluiceError as error:
                    terminal.error(str(error))
                    code = code or (2 if isinstance(error, InputError) else 1)
                except KeyboardInterrupt:
                    if not self._interactive:
                        raise
                    terminal.note("\nStopped.")
        finally:
            self._session.release()
        if self._as_json:
            terminal.print_json(self._fields())
        if code and not self._interactive:
            raise typer.Exit(code)

    def _lines(self) -> Iterator[str]:
        if self._interactive:
            from sluice.cli.line_editor import typed_lines

        for line in map(str.strip, typed_lines() if self._interactive else standard_input_lines()):
            if line.lower() in EXITS:
                return
            if line:
                yield line

    def _handle(self, line: str) -> None:
        if not COMMAND.match(line):
            escaped = line.startswith("/") and COMMAND.match(line, 1)
            return self._answer(line[1:] if escaped else line)
        match chat_settings.first_word(line):
            case "/help" | "/?", _:
                self._show(terminal.table(HELP))
            case "/stats", "":
                self._show(self._stats())
            case "/clear", "":
                self._begin(Conversation(self._conversation.system, self._conversation.options))
                self._files, self._images = SavedChats(), []
                terminal.note("The conversation is cleared.")
            case "/set", "":
                self._show(terminal.table(chat_settings.rows(self._conversation)))
            case "/set", words:
                name = chat_settings.change(self._conversation, words)
                terminal.note(f"{name}: {chat_settings.rows(self._conversation)[name]}")
            case "/image", "":
                raise InputError("/image needs a file, as in /image photo.jpg")
            case "/image", name if name.lower() == "clear":
                self._images = []
                terminal.note("The next message has no images.")
            case "/image", name:
                self._attach(name)
            case "/model", "":
                self._show(self._whereabouts)
            case "/model", name:
                self._switch(chat_settings.unquoted(name))
            case ("/save" | "/save!" | "/load") as command, "":
                raise InputError(f"{command} needs a file, as in {command} chat.json")
            case ("/save" | "/save!") as command, name:
                self._save(chat_settings.unquoted(name), replace=command == "/save!")
            case "/load", name:
                self._load(chat_settings.unquoted(name))
            case command, _:
                fault = "takes nothing after it" if command in (*HELP, *EXITS) else "is not a command"
                raise InputError(f"{command} {fault}; see /help, or start with /{command} to send it as text")

    def _attach(self, typed: str) -> None:
        """A terminal writes the name of a file that is dropped on it in quotes, or with backslashes."""
        name = chat_settings.unquoted(typed)
        image = read_image(re.sub(r"\\(\W)", r"\1", name) if name == typed else name)
        try:
            self._session.check_message(user_message("", [image]))
        except SluiceError as error:
            raise _with_aside(error, f"{name} is not attached") from error
        self._images.append(image)
        count = len(self._images)
        terminal.note(f"The next message has {count} image{'s' * (count > 1)}.")

    def _answer(self, text: str) -> None:
        conversation, session, question = self._conversation, self._session, user_message(text, self._images)
        dropped_before = conversation.dropped
        try:
            answer = conversation.ask(session, question)
        except SluiceError as error:
            if self._images:
                raise _with_aside(error, "the images stay attached until /image clear") from error
            if not conversation.turns:
                raise
            raise _with_aside(error, "the conversation so far is kept") from error

        self._images = []
        if count := conversation.dropped - dropped_before:
            full = f"The context of {session.context:,} tokens is full"
            terminal.note(f"{full}, so the chat dropped its oldest {_turns(count).removeprefix('1 ')}.")
        display = Display(self._output)
        with suppress(KeyboardInterrupt):
            display.show(answer)
        conversation.turns.append((question, display.message))
        self._answers.append(figures := answer.end())
        report.note_ending(figures, session, summary=self._verbose)

    def _switch(self, name: str) -> None:
        """The old model is freed first, or the new one would be planned for the memory that it leaves."""
        try:
            session = self._session_of(name)
            session.check()
            self._session.release()
            session.load()
        except Exception as error:
            raise _with_aside(error, f"the chat goes on with {self._session.name}") from error
        self._session = session
        self._conversation.dropped = 0  # This context may be longer.
        if self._conversation.options.pop("logit_bias", None):
            terminal.note("Left out, as given for another model's tokens: --logit-bias.")
        terminal.note(self._whereabouts)

    def _save(self, name: str, *, replace: bool) -> None:
        path = self._files.save(name, self._conversation, self._session.name, replace=replace)
        terminal.note(f"Saved {_turns(len(self._conversation.turns))} in {path}.")

    def _load(self, name: str) -> None:
        conversation, model = self._files.load(name)
        conversation.options["logit_bias"] = self._conversation.options.get("logit_bias")
        self._begin(conversation)
        other = f" It was saved with another model: /model {model}" * (model != self._session.name)
        terminal.note(f"Loaded {_turns(len(conversation.turns))}.{other}")
        if self._interactive and conversation.turns:
            question, answer = conversation.turns[-1]
            terminal.note(f"> {text_of(question, '[image]')}\n{answer['content']}")

    def _begin(self, conversation: Conversation) -> None:
        self._conversation, self._answers = conversation, []

    def _stats(self) -> str:
        last = self._answers[-1] if self._answers else None
        rows = {
            "Last answer": report.answer_summary(last)
            if last
            else "stopped"
            if self._answers
            else "none yet",
            "Context": f"{last.context_used if last else 0:,} of {self._session.context:,} tokens",
        }
        return self._session.stats(rows)

    def _fields(self) -> dict[str, Any]:
        return {
            "messages": self._conversation.transcript,
            "answers": [answer.json_fields for answer in self._answers if answer],
            "dropped_turns": self._conversation.dropped,
        }

    @property
    def _whereabouts(self) -> str:
        return f"{self._session.name} on {self._session.description}."

    def _show(self, text: str) -> None:
        terminal.write(text, self._output)


def _with_aside(error: Exception, aside: str) -> SluiceError:
    return (InputError if isinstance(error, InputError) else SluiceError)(
        f"{str(error) or repr(error)} ({aside})"
    )


def _turns(count: int) -> str:
    return "1 turn" if count == 1 else f"{count:,} turns"
