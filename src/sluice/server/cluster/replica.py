"""One engine and its routes, in a process that Ray Serve runs."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from prometheus_client.core import Metric
from ray import serve
from starlette.types import ASGIApp

from sluice.engine.engine import Engine
from sluice.errors import DeviceError
from sluice.planner.sharing import Process
from sluice.server.app import create_app
from sluice.server.cluster.placement import Placement
from sluice.server.http.access import Access
from sluice.server.http.hosting import favour_the_engine
from sluice.server.metrics import labelled, merged
from sluice.server.models.loading import description, preload
from sluice.server.models.pool import ModelPool
from sluice.server.models.served import ServedModel
from sluice.server.service import Service

PATIENCE_SECONDS = 5  # A replica that takes longer fails a metrics scrape, or is stopped by force.


@dataclass(frozen=True)
class ReplicaSpec:
    served: ServedModel
    on_loaded: Callable[[Engine], None]
    folder: str  # the working directory, for relative paths
    access: Access
    max_queue: int


class _ReplicaService(Service):
    async def figures(self) -> list[Metric]:
        """Returns the metrics of all replicas, since a scrape cannot choose which one it reaches."""
        context = serve.get_replica_context()
        peers = serve.get_deployment_handle(context.deployment, context.app_name)
        answers = await peers.broadcast("figures").results_async(
            timeout_s=PATIENCE_SECONDS, return_exceptions=True
        )
        return merged(answer for answer in answers if isinstance(answer, list))


@serve.ingress()
class Replica:
    def __init__(self, spec: ReplicaSpec, placement: Placement) -> None:
        from sluice.system import core_kinds, default_threads

        with suppress(OSError):  # Another machine may lack the folder, and need no relative path.
            os.chdir(spec.folder)
        if placement.per_machine > 1:  # Each replica would claim all the performance cores.
            os.environ.setdefault(core_kinds.VARIABLE, "off")
        threads = max(1, default_threads() // placement.per_machine)
        settings = {"device": placement.device, "threads": threads, **spec.served.settings}
        spec.on_loaded(engine := preload(Process(), replace(spec.served, settings=settings)))
        pool = ModelPool.of(engine, spec.served, reloads=False)  # Ray replaces a failed replica instead.
        self._service = _ReplicaService(pool, spec.max_queue)
        self._access, self._description = spec.access, description(engine)
        favour_the_engine()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return create_app(self._service, self._access)

    async def check_health(self) -> None:
        """Raises if the engine is down, which makes Ray Serve replace the replica."""
        if failure := self._service.models.failure():
            raise DeviceError(failure.message)

    async def drain(self, seconds: float) -> None:
        await self._service.drain(seconds)

    async def describe(self) -> str:
        return self._description

    async def figures(self) -> list[Metric]:
        replica = serve.get_replica_context().replica_id.unique_id
        return labelled(self._service.metrics.collect(), replica=replica)
