"""`sluice serve`: the HTTP server."""

import logging
import math
import os
import signal
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from socket import socket
from threading import Event
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from sluice.cli import terminal, tiers
from sluice.cli.answer_options import ReasoningOptions
from sluice.cli.local_server import KEY_VARIABLE, announced
from sluice.cli.options import DraftedModelOptions, SamplingOptions, Verbose, refuse_given, setting_flag
from sluice.errors import InputError, SluiceError
from sluice.sampling.options import MAX_TOKENS
from sluice.server.http.listener import is_loopback, listen, url_of
from sluice.settings import SERVER
from sluice.util.arguments import parse_duration, real_number, whole_number
from sluice.util.collector import importing_torch
from sluice.util.options import option

if TYPE_CHECKING:
    from sluice import Engine
    from sluice.server.http.access import Access
    from sluice.server.models.served import ServedModels

DEFAULT_KEEP_ALIVE_SECONDS = 1800.0


@dataclass(frozen=True)
class ServerOptions:
    host: str = option(SERVER, "ADDRESS", "Where to listen ({default}).", default="127.0.0.1")
    port: int = option(SERVER, "N", "The port; 0 is any free one ({default}).", default=8080)
    api_key: str | None = option(SERVER, "KEY", f"Require this key of clients (${KEY_VARIABLE}, or none).")
    cors_origin: list[str] | None = option(
        SERVER, "URL", "Let web pages from here call, or * for any. May be repeated."
    )
    config: str | None = option(SERVER, "FILE", "A TOML file of models, with their aliases and options.")
    keep_alive: str | None = option(
        SERVER, "TIME", "How long an idle model stays loaded; -1 is for ever (30m, or for ever with one -m)."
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


class ServedOptions(DraftedModelOptions):
    """The flags of the models. Here -m may be repeated or left out."""

    table: ClassVar = {
        **DraftedModelOptions.table,
        "model": replace(
            DraftedModelOptions.table["model"],
            help="A model to serve. May be repeated (every model in `sluice list`).",
            flag_type=list[str],
        ),
    }

    def settings(self) -> dict[str, Any]:
        keywords = DraftedModelOptions(self, model="").keywords()
        return {name: value for name, value in keywords.items() if name != "model"}


class DefaultSampling(SamplingOptions):
    """The options of a request that leaves them out."""

    table: ClassVar = {**SamplingOptions.table, "max_tokens": replace(MAX_TOKENS, default="the context")}


def serve(
    model: ServedOptions,
    options: ServerOptions,
    sampling: DefaultSampling,
    reasoning: ReasoningOptions,
    verbose: Verbose = False,
) -> None:
    """Serve models over HTTP, with the OpenAI, Anthropic and Ollama APIs and a chat page."""
    from sluice.server.http.access import Access

    given = model["model"] or []
    settings = model.settings() | ({} if options.max_batch is None else {"max_batch": options.max_batch})
    defaults = {name: value for name, value in sampling.keywords().items() if value != {}}
    whole_number("--max-queue", options.max_queue, 0)
    real_number("--drain", options.drain, 0)
    keep_alive = math.inf if len(given) == 1 else DEFAULT_KEEP_ALIVE_SECONDS
    if options.keep_alive is not None:
        keep_alive = parse_duration("--keep-alive", options.keep_alive)
    if not options.ray:
        refuse_given({"--replicas": options.replicas}, "without --ray")
    else:
        refuse_given({"--keep-alive": options.keep_alive}, "with --ray")
        whole_number("--replicas", 1 if options.replicas is None else options.replicas, 1)
        if len(given) != 1:
            raise InputError("--ray serves one model; give -m once")
    key = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key

    with listen(options.host, options.port) as listener:
        access = Access(key, options.cors_origin or (), loopback=is_loopback(listener))
        if key is None and not is_loopback(listener):
            terminal.note("There is no --api-key, so anyone who can reach this port can use the model.")
        with importing_torch():
            import sluice.server.app  # noqa: F401
            from sluice.server.models.config import served_models
            from sluice.server.models.served import ServedModel

        common = ServedModel("", "", (), settings, defaults | reasoning.keywords(), keep_alive)
        models = served_models(given, options.config, common)
        (_serve_on_ray if options.ray else _serve_here)(models, options, listener, access, verbose)


def _serve_here(
    models: "ServedModels", options: ServerOptions, listener: socket, access: "Access", verbose: bool
) -> None:
    from sluice.portability.process import raise_file_limit
    from sluice.server.http.hosting import HttpServer, favour_the_engine
    from sluice.server.models import loading
    from sluice.server.models.pool import ModelPool
    from sluice.server.service import Service

    pool, url = ModelPool(models, loading.load), url_of(listener)
    with ExitStack() as cleanup:
        cleanup.callback(pool.close_engines)
        if models.only:
            tiers.note_placement(engine := pool.preload(models.only))
            notes = [
                f"Serving {models.only.name} at {url} on {loading.description(engine)}.",
                *_features(engine),
            ]
            del engine  # It may be unloaded.
            if guests := ", ".join(guest.name for guest in models.only.guests):
                notes.append(f"A request gets an adapter by naming it as its model: {guests}.")
        else:
            count = len(loading.checked(models))
            notes = [f"Serving {count} model{'s' * (count != 1)} at {url} and loading each on demand."]

        def on_ready() -> None:
            favour_the_engine()
            cleanup.enter_context(announced(url))
            terminal.note("\n".join(notes))

        raise_file_limit()
        _start_log(verbose)
        server = HttpServer(Service(pool, options.max_queue), access, options.drain, on_ready)
        server.run([listener])
    if server.interrupted:
        raise KeyboardInterrupt


def _start_log(verbose: bool) -> None:
    log, handler = logging.getLogger("sluice"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)


def _serve_on_ray(
    models: "ServedModels", options: ServerOptions, listener: socket, access: "Access", verbose: bool
) -> None:
    from sluice.server.cluster.placement import place

    try:
        from sluice.server.cluster.deployment import deploy, joined
        from sluice.server.cluster.replica import ReplicaSpec
    except ModuleNotFoundError as error:
        raise SluiceError(
            f"--ray needs {error.name}; run `pip install '.[ray]'` in Sluice's folder"
        ) from None

    def on_loaded(engine: "Engine") -> None:
        """This runs in a replica, whose output Ray forwards."""
        _start_log(verbose)
        tiers.note_placement(engine)
        for note in _features(engine):
            terminal.note(note)

    (served,) = models.named
    url, (host, port, *_) = url_of(listener), listener.getsockname()
    with suppress(_Terminated), joined() as cards:
        signal.signal(signal.SIGTERM, _terminate)
        placement = place(cards, served.settings.get("device"), options.replicas)
        listener.close()  # Ray Serve's proxy takes the port over.
        spec = ReplicaSpec(served, on_loaded, str(Path.cwd()), access, options.max_queue)
        replicas = deploy(spec, placement, host, port)
        try:
            with suppress(_Terminated), announced(url):
                counts = Counter(replicas.describe())
                kinds = "; ".join(f"{count} on {kind}" for kind, count in counts.items())
                terminal.note(f"Serving {served.name} at {url} from replicas: {kinds}.")
                Event().wait()
            replicas.drain(options.drain)
        finally:
            replicas.drain(0)


class _Terminated(BaseException):
    pass


def _terminate(*_: object) -> None:
    raise _Terminated


def _features(engine: "Engine") -> list[str]:
    notes = [f"Draft: {engine.draft}."] if engine.draft else []
    if engine.lora:
        notes.append(f"Adapter: {engine.lora}.")
    if engine.compress:
        notes.append(f"Long prompts are compressed with {engine.compress}, which loses text.")
    return notes
