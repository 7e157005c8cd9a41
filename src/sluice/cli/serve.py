"""`sluice serve`: the HTTP server."""

import os
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from sluice.arguments import real_number, whole_number
from sluice.cli import report, terminal
from sluice.cli.options import DraftedModelOptions, Verbose

KEY_VARIABLE = "SLUICE_API_KEY"


def _server(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel="Server", show_default=False)


@dataclass(frozen=True)
class ServerOptions:
    host: Annotated[str, _server("--host", "ADDRESS", "Where to listen (127.0.0.1).")] = "127.0.0.1"
    port: Annotated[int, _server("--port", "N", "The port; 0 is any free one (8080).")] = 8080
    api_key: Annotated[
        str | None, _server("--api-key", "KEY", f"Require this key of clients (${KEY_VARIABLE}, or none).")
    ] = None
    cors_origin: Annotated[
        list[str] | None,
        _server("--cors-origin", "URL", "Let web pages from here call, or * for any. May be repeated."),
    ] = None
    max_batch: Annotated[int | None, _server("--max-batch", "N", "Answers generated at once (32).")] = None
    max_queue: Annotated[int, _server("--max-queue", "N", "Answers that may wait besides those (256).")] = 256
    drain: Annotated[
        float, _server("--drain", "SECONDS", "How long answers may go on after SIGTERM (30).")
    ] = 30


def serve(model: DraftedModelOptions, options: ServerOptions, verbose: Verbose = False) -> None:
    """Serve a model over HTTP, with the OpenAI and Anthropic APIs."""
    from sluice.server.access import Access
    from sluice.server.listener import is_loopback, listen, url_of

    model.keywords()
    whole_number("--max-queue", options.max_queue, 0)
    real_number("--drain", options.drain, 0)
    key = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key

    with listen(options.host, options.port) as listener:
        access = Access(key, options.cors_origin or (), loopback=is_loopback(listener))
        if key is None and not is_loopback(listener):
            terminal.note("There is no --api-key, so anyone who can reach this port can use the model.")
        with model.load(cache_tokens="auto", max_batch=options.max_batch) as engine:
            from sluice.server.hosting import HttpServer, favour_the_engine
            from sluice.server.service import Service

            service = Service(engine, options.max_queue)

            def on_ready() -> None:
                favour_the_engine()
                terminal.note(
                    f"Serving {service.model} at {url_of(listener)} "
                    f"on {engine.description}, with a context of {engine.context:,} tokens."
                )
                report.note_draft(engine)
                if engine.compress:
                    terminal.note(f"Long prompts are compressed with {engine.compress}, which loses text.")

            engine.prepare_grammars()
            server = HttpServer(service, access, options.drain, on_ready)
            server.run([listener])
    if server.interrupted:
        raise KeyboardInterrupt
