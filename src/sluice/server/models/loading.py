"""Loads and unloads an engine of the server. All of it is slow, and runs off the event loop."""

import asyncio
import gc
import time
from collections.abc import Callable
from contextlib import closing, suppress

from sluice.checkpoint import open_checkpoint
from sluice.checkpoint.loader import WritesNoTextError
from sluice.components import chosen_draft, chosen_scorer
from sluice.engine.engine import Engine, SharedEngine
from sluice.errors import InputError
from sluice.lora.adapters import opened_adapters
from sluice.planner.sharing import Process
from sluice.server.errors import log
from sluice.server.models.served import ServedModel, ServedModels
from sluice.settings import check_settings
from sluice.speculate.choice import FILE
from sluice.system.memory import release_free_ram
from sluice.util.collector import collect_frozen
from sluice.util.progress import progress_reported

REPORT_SECONDS = 5.0


def checked(models: ServedModels) -> list[ServedModel]:
    """Return all the models. Whatever has to be downloaded is fetched now, so that no request does it."""
    for served in models.named:
        settings = check_settings(served.engine_settings)
        with (
            suppress(WritesNoTextError),  # Such a model has no draft, and has been fetched by now.
            closing(open_checkpoint(served.location)) as checkpoint,
            chosen_draft(checkpoint, settings),
            chosen_scorer(settings),
            opened_adapters(settings.lora, checkpoint),
        ):
            pass
    if models.discovered_settings is not None:
        settings = check_settings(models.discovered_settings)
        if settings.draft and settings.draft.kind == FILE:
            raise InputError(
                "a draft's file suits one model; give it with -m, or in that model's --config table"
            )
        with chosen_scorer(settings):
            pass
    return asyncio.run(models.all())


def open_engine(process: Process, served: ServedModel) -> Engine:
    return SharedEngine(process, served.location, **{"cache_tokens": "auto", **served.engine_settings})


def preload(process: Process, served: ServedModel) -> Engine:
    """No request waits for this load, so it also does what would delay the first one with a schema."""
    engine = open_engine(process, served)
    engine.prepare_grammars()
    return engine


def load(process: Process, served: ServedModel, report: Callable[[float], None]) -> Engine:
    log.info("Loading %s.", served.name)
    started = logged = time.monotonic()

    def advance(label: str, share: float) -> None:
        nonlocal logged
        report(share)
        if (now := time.monotonic()) >= logged + REPORT_SECONDS:
            logged = now
            log.info("%s: %.0f%%.", label, 100 * share)

    with progress_reported(advance):
        engine = open_engine(process, served)
    log.info("Loaded %s in %.1f s on %s.", served.name, time.monotonic() - started, description(engine))
    return engine


def unload(engine: Engine, *, frozen: bool) -> None:
    """A model that was loaded before the server started is `frozen`, among all of torch's objects."""
    engine.close()
    (collect_frozen if frozen else gc.collect)()
    release_free_ram()


def description(engine: Engine) -> str:
    return f"{engine.description}, with a context of {engine.context:,} tokens"
