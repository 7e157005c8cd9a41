"""`sluice serve`: the HTTP server."""

import os
import signal
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from socket import socket
from threading import Event
from typing import TYPE_CHECKING, Annotated, Any

from sluice.cli import report, terminal
from sluice.cli.options import DraftedModelOptions, Verbose, refuse_given, setting_flag
from sluice.errors import SluiceError
from sluice.server.http.listener import is_loopback, listen, url_of
from sluice.settings import SERVER
from sluice.util.arguments import real_number, whole_number
from sluice.util.options import option

if TYPE_CHECKING:
    from sluice import Engine
    from sluice.server.http.access import Access

KEY_VARIABLE = "SLUICE_API_KEY"


@dataclass(frozen=True)
class ServerOptions:
    host: str = option(SERVER, "ADDRESS", "Where to listen ({default}).", default="127.0.0.1")
    port: int = option(SERVER, "N", "The port; 0 is any free one ({default}).", default=8080)
    api_key: str | None = option(SERVER, "KEY", f"Require this key of clients (${KEY_VARIABLE}, or none).")
    cors_origin: list[str] | None = option(
        SERVER, "URL", "Let web pages from here call, or * for any. May be repeated."
    )
    max_batch: Annotated[int | None, setting_flag("max_batch")] = None
    max_queue: int = option(SERVER, "N", "Answers that may wait besides those ({default}).", default=256)
    drain: float = option(
        SERVER, "SECONDS", "How long answers may go on after SIGTERM ({default}).", default=30
    )
    ray: bool = option(
        SERVER, None, "Run replicas behind this port, on the Ray cluster of this machine.", default=False
    )
    replicas: int | None = option(SERVER, "N", "Replicas for --ray (one a GPU).")


def serve(model: DraftedModelOptions, options: ServerOptions, verbose: Verbose = False) -> None:
    """Serve a model over HTTP, with the OpenAI and Anthropic APIs."""
    from sluice.server.http.access import Access

    model.keywords()
    whole_number("--max-queue", options.max_queue, 0)
    real_number("--drain", options.drain, 0)
    if not options.ray:
        refuse_given({"--replicas": options.replicas}, "without --ray")
    elif options.replicas is not None:
        whole_number("--replicas", options.replicas, 1)
    key = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key

    with listen(options.host, options.port) as listener:
        access = Access(key, options.cors_origin or (), loopback=is_loopback(listener))
        if key is None and not is_loopback(listener):
            terminal.note("There is no --api-key, so anyone who can reach this port can use the model.")
        (_serve_on_ray if options.ray else _serve_here)(model, options, listener, access)


def _serve_here(
    model: DraftedModelOptions, options: ServerOptions, listener: socket, access: "Access"
) -> None:
    with _load(model, options.max_batch) as engine:
        from sluice.server.http.connections import raise_file_limit
        from sluice.server.http.hosting import HttpServer, favour_the_engine
        from sluice.server.service import Service

        raise_file_limit()
        service = Service(engine, options.max_queue)

        def on_ready() -> None:
            favour_the_engine()
            terminal.note(f"Serving {service.model} at {url_of(listener)} on {service.description}.")
            _note_features(engine)

        server = HttpServer(service, access, options.drain, on_ready)
        server.run([listener])
    if server.interrupted:
        raise KeyboardInterrupt


def _serve_on_ray(
    model: DraftedModelOptions, options: ServerOptions, listener: socket, access: "Access"
) -> None:
    from sluice.server.cluster.placement import place

    try:
        from sluice.server.cluster.deployment import deploy, joined
        from sluice.server.cluster.replica import ReplicaSpec
    except ModuleNotFoundError as error:
        raise SluiceError(
            f"--ray needs {error.name}; run `pip install '.[ray]'` in Sluice's folder"
        ) from None

    def load(**defaults: Any) -> "Engine":
        """Load the engine in a replica, whose output Ray forwards."""
        _note_features(engine := _load(model, options.max_batch, **defaults))
        return engine

    url, (host, port, *_) = url_of(listener), listener.getsockname()
    with suppress(_Terminated), joined() as cards:
        signal.signal(signal.SIGTERM, _terminate)
        placement = place(cards, model["device"], options.replicas)
        listener.close()  # Ray Serve's proxy takes the port over.
        replicas = deploy(
            ReplicaSpec(load, str(Path.cwd()), access, options.max_queue), placement, host, port
        )
        try:
            with suppress(_Terminated):
                described = replicas.describe()
                kinds = "; ".join(f"{count} on {kind}" for (_, kind), count in Counter(described).items())
                terminal.note(f"Serving {described[0][0]} at {url} from replicas: {kinds}.")
                Event().wait()
            replicas.drain(options.drain)
        finally:
            replicas.drain(0)


class _Terminated(BaseException):
    pass


def _terminate(*_: object) -> None:
    raise _Terminated


def _load(model: DraftedModelOptions, max_batch: int | None, **defaults: Any) -> "Engine":
    engine = model.load(cache_tokens="auto", max_batch=max_batch, **defaults)
    engine.prepare_grammars()
    return engine


def _note_features(engine: "Engine") -> None:
    report.note_draft(engine)
    if engine.compress:
        terminal.note(f"Long prompts are compressed with {engine.compress}, which loses text.")
