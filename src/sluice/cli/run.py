"""`sluice run`: one answer or a chat, from a running server if one has the model."""

import sys
from contextlib import ExitStack
from typing import Annotated, ClassVar

import typer

from sluice.cli import report, terminal
from sluice.cli.answer_options import ReasoningOptions
from sluice.cli.chat import Chat
from sluice.cli.conversation import Conversation
from sluice.cli.engine_session import EngineSession, settings_for
from sluice.cli.generate import Prompt
from sluice.cli.images import read_image, user_message
from sluice.cli.options import DraftedModelOptions, Images, SamplingOptions, System, Verbose
from sluice.cli.session import Display, Session
from sluice.cli.text_input import STANDARD_INPUT, is_interactive, typed_text
from sluice.util.options import spelling


class LoadingOptions(DraftedModelOptions):
    """The flags of a model that is named without -m."""

    table: ClassVar = {name: each for name, each in DraftedModelOptions.table.items() if name != "model"}

    def given(self) -> list[str]:
        """Return the flags that were given. A switch has its default value when it was not."""
        return [
            spelling(name if value is not False else f"no_{name}")
            for name, value in self.items()
            if value not in (None, []) and value is not self.table[name].default
        ]


def run(
    *,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A name from `sluice list`, a hub model or a path.")
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="The text. Piped input goes before it.", show_default=False),
    ] = None,
    loading: LoadingOptions,
    sampling: SamplingOptions,
    reasoning: ReasoningOptions,
    system: System = None,
    image_files: Images = None,
    verbose: Verbose = False,
) -> None:
    """Answer a prompt, or chat without one. A running server that has the model is used."""
    conversation = Conversation(system and typed_text(system), sampling.keywords() | reasoning.keywords())
    settings = DraftedModelOptions(loading, model=model).keywords()
    del settings["model"]
    images = list(map(read_image, image_files or ()))

    def session_of(name: str) -> Session:
        from sluice.cli.served_model import find_served
        from sluice.cli.server_session import ServerSession

        if served := find_served(name):
            if not (flags := loading.given()):
                return ServerSession(name, served)
            url = served.server.url
            terminal.note(f"{name} is loaded here, because the server at {url} cannot take {flags[0]}.")
        return EngineSession(name, settings_for(name, model, settings))

    if not words and is_interactive():
        return Chat(model, session_of, conversation, images=images, verbose=verbose).run()
    texts = [word for word in words or () if word != STANDARD_INPUT]
    dash = [STANDARD_INPUT] * (STANDARD_INPUT in (words or ()))
    prompt = Prompt([" ".join(texts), *dash], "run", patient=True)
    _answer_once(session_of(model), conversation, prompt, images, verbose=verbose)


def _answer_once(
    session: Session, conversation: Conversation, prompt: Prompt, images: list[str], *, verbose: bool
) -> None:
    with ExitStack() as cleanup:
        cleanup.callback(session.release)
        answer = conversation.ask(session, user_message(prompt.read(session), images))
        Display(sys.stdout).show(answer)
        report.note_ending(answer.end(), session, summary=verbose)
        if verbose:
            terminal.note(f"{session.name} on {session.description}.")
            session.note_setup(verbose=True)
