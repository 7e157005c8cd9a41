"""Loads models when requests name them, and unloads idle ones for room or after their keep-alive time."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from sluice.engine.engine import Engine
from sluice.errors import DeviceError, InputError
from sluice.planner.plan import MemoryPlan
from sluice.planner.sharing import Neighbours, Process
from sluice.server.errors import ApiError, as_api_error, log, shutting_down
from sluice.server.models import loading
from sluice.server.models.resident import Resident
from sluice.server.models.served import ServedModel, ServedModels
from sluice.server.recovery import Recovery

Load = Callable[[Process, ServedModel, Callable[[float], None]], Engine]  # It reports the share it has read.
_FOR_ROOM = "to make room"


class _Abandoned(BaseException):
    """Every request that waited for a load has gone."""


@dataclass(eq=False)
class Lease:
    """A request's claim on a model, which is not unloaded from when it is granted until it is released."""

    served: ServedModel
    keep_alive: float | None
    granted: "asyncio.Future[Resident | ApiError]" = field(default_factory=asyncio.Future)

    @property
    def held(self) -> Resident | None:
        outcome = self.granted.result() if self.granted.done() and not self.granted.cancelled() else None
        return outcome if isinstance(outcome, Resident) else None

    async def resident(self) -> Resident:
        if isinstance(outcome := await self.granted, ApiError):
            raise outcome
        return outcome


class ModelPool:
    """Only the event loop may use it, once that runs.

    Models are loaded one at a time, in the order of their first request, and a load serves all who have
    waited for it. A model that must make room takes no new requests, so no client can keep another out.
    """

    def __init__(self, models: ServedModels, load: Load | None, *, reloads: bool = True) -> None:
        """Without `load`, the pool keeps what it is given. `reloads` concerns a failed engine."""
        self.models, self._load = models, load
        self._reloads = reloads and models.only is not None  # One of several is just unloaded.
        self._process = Process(None if models.only else Neighbours(self._plans, self._evict_from_thread))
        self._residents: dict[str, Resident] = {}
        self._waiting: dict[str, list[Lease]] = {}  # by name, in the order of the loads
        self._loader: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._closing = False
        self._device_failure: str | None = None
        self.loading: str | None = None
        self.loaded_share = 0.0
        self.loads = self.unloads = 0

    @classmethod
    def of(cls, engine: Engine, served: ServedModel, *, reloads: bool = True) -> "ModelPool":
        """Return a pool that serves only this engine, and never closes it."""
        pool = cls(ServedModels([served]), None, reloads=reloads)
        pool._add(served, engine)
        return pool

    def preload(self, served: ServedModel) -> Engine:
        """Load the first model, before the event loop runs."""
        return self._add(served, loading.preload(self._process, served)).engine

    def start(self) -> None:
        """Start the keep-alive time of a model that was loaded before the event loop ran."""
        for resident in self.residents:
            self._settle(resident)

    @property
    def residents(self) -> list[Resident]:
        return [each for each in self._residents.values() if not each.closed]

    async def served(self) -> list[ServedModel]:
        return await self.models.all()

    async def find(self, name: object) -> ServedModel:
        return await self.models.find(name, [each.served for each in self.residents])

    def resident(self, served: ServedModel) -> Resident | None:
        name = self.models.host(served).name
        return next((each for each in self.residents if each.served.name == name), None)

    def failure(self) -> ApiError | None:
        """Return the error that keeps every request from being answered, if there is one."""
        if self._device_failure:
            return ApiError(503, self._device_failure, "engine_failed", quotes=False)
        resident = self.models.only and self.resident(self.models.only)
        return resident.recovery.check() if resident else None

    # Leases

    @asynccontextmanager
    async def use(self, served: ServedModel, keep_alive: float | None = None) -> AsyncIterator[Resident]:
        lease = self.lease(served, keep_alive)
        try:
            yield await lease.resident()
        finally:
            self.release(lease)

    def lease(self, served: ServedModel, keep_alive: float | None = None) -> Lease:
        if self._closing:
            raise shutting_down()
        served = self.models.host(served)
        lease = Lease(served, keep_alive)
        if resident := self.resident(served):
            self._settle(resident)
        if resident and not resident.leaving:
            self._grant(lease, resident)
        else:
            self._waiting.setdefault(served.name, []).append(lease)
            self._loader = self._loader or asyncio.create_task(self._load_waiting())
        return lease

    def release(self, lease: Lease) -> None:
        if resident := lease.held:
            resident.users -= 1
            resident.last_used = time.time()
            self._settle(resident)
        else:
            lease.granted.cancel()
            self._changed.set()

    def _grant(self, lease: Lease, outcome: Resident | ApiError) -> None:
        if lease.granted.done():
            return
        lease.granted.set_result(outcome)
        if isinstance(outcome, Resident):
            outcome.users += 1
            outcome.keep_alive = outcome.keep_alive if lease.keep_alive is None else lease.keep_alive
            outcome.on_expiry(None)

    def _is_wanted(self, name: str) -> bool:
        return any(not lease.granted.done() for lease in self._waiting.get(name, ()))

    # Loading

    async def _load_waiting(self) -> None:
        while self._waiting:
            name, (first, *_) = next(iter(self._waiting.items()))
            outcome = await self._outcome(first.served)
            if outcome is None and self._is_wanted(name):  # A request came while the load was given up.
                continue
            for lease in self._waiting.pop(name):
                self._grant(lease, outcome or shutting_down())
            if isinstance(outcome, Resident):
                self._settle(outcome)
        self._loader = None

    async def _outcome(self, served: ServedModel) -> Resident | ApiError | None:
        """Return the loaded model, or why it did not load, or None if nobody wants it any more."""
        self.loading, self.loaded_share, self._loop = served.name, 0.0, asyncio.get_running_loop()
        try:
            while self._check_wanted() and (old := self._residents.get(served.name)):
                if not old.leaving:
                    return old
                await self._change()
            assert self._load
            report = partial(setattr, self, "loaded_share")
            engine = await asyncio.to_thread(self._load, self._process, served, report)
        except _Abandoned:
            return None
        except Exception as error:
            self._device_failure = str(error) if isinstance(error, DeviceError) else self._device_failure
            reason = str(error) if isinstance(error, InputError) else as_api_error(error).message
            message = f"{served.name} could not be loaded: {reason}"
            return ApiError(500, message, "model_load_failed", quotes=False)
        finally:
            self.loading = None
        self.loads, self._device_failure = self.loads + 1, None
        return self._add(served, engine)

    def _add(self, served: ServedModel, engine: Engine) -> Resident:
        recovery = Recovery(engine, reloads=self._reloads, replaced=self.models.only is None)
        self._residents[served.name] = resident = Resident(served, engine, recovery)
        return resident

    def _check_wanted(self) -> bool:
        if not (self.loading and self._is_wanted(self.loading)):
            raise _Abandoned
        return True

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _plans(self) -> list[MemoryPlan]:
        return [each.plan for each in list(self._residents.values()) if each.plan]

    def _evict_from_thread(self) -> None:
        asyncio.run_coroutine_threadsafe(self._evict(), self._loop).result()

    async def _evict(self) -> None:
        """Return once a model has been unloaded. If none is idle, one stops taking requests."""
        before, chosen = self.unloads, None
        try:
            while self._check_wanted() and self._residents and self.unloads == before:
                if not any(each.closed for each in self._residents.values()):
                    best = min(self.residents, key=lambda one: (not one.idle, not one.leaving, one.last_used))
                    chosen = chosen if best.idle or best.leaving else best
                    self._dismiss(best, _FOR_ROOM)
                await self._change()
        finally:
            if chosen and not chosen.closed and chosen.leaving == _FOR_ROOM:
                chosen.leaving = None
                for lease in self._waiting.get(chosen.served.name, ()):
                    self._grant(lease, chosen)

    # Unloading

    async def unload(self, served: ServedModel) -> None:
        """Unload the model now if it is idle, and otherwise when its requests have ended."""
        if self._load and (resident := self.resident(served)):
            resident.keep_alive = 0
            if resident.idle:
                self._dismiss(resident, "on request")
            if resident.closed:
                await asyncio.shield(resident.closed)

    def close(self) -> None:
        """Refuse those who wait for a model, and any later ones."""
        self._closing = True
        for leases in self._waiting.values():
            for lease in leases:
                self._grant(lease, shutting_down())
        self._changed.set()

    def close_engines(self) -> None:
        """Call this after the event loop has ended."""
        for resident in self._residents.values():
            resident.engine.close()

    def _dismiss(self, resident: Resident, reason: str) -> None:
        resident.leaving = resident.leaving or reason
        self._settle(resident)

    def _settle(self, resident: Resident) -> None:
        """Unload the model if that is due, or else start its keep-alive time if it is idle."""
        if not self._load or resident.closed:
            return
        if not self._reloads and resident.engine.failure:
            resident.leaving = "after a failure"
        if resident.idle and resident.leaving:
            resident.on_expiry(None)
            resident.closed = asyncio.create_task(self._close(resident))
        elif not resident.users:
            resident.on_expiry(partial(self._expire, resident))
        if resident.idle:
            self._changed.set()

    def _expire(self, resident: Resident) -> None:
        if resident.idle:
            self._dismiss(resident, "after its keep-alive time")

    async def _close(self, resident: Resident) -> None:
        try:
            await asyncio.to_thread(loading.unload, resident.engine, frozen=bool(self.models.only))
            log.info("Unloaded %s %s.", resident.served.name, resident.leaving)
        finally:
            del self._residents[resident.served.name]
            self.unloads += 1
            self._changed.set()
