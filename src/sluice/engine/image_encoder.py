"""Runs a model's vision tower for the loop, one image at a time, and remembers the latest features.

A thread of its own steps through the tower. Where the tower shares a processor with the decoder, that thread
hands each slice of the work to the loop, which runs it between two steps.
"""

import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import torch

from sluice.engine.loop import Loop
from sluice.errors import CapacityError, DeviceError, SluiceError, one_line
from sluice.kernels.backend import Backend
from sluice.planner.budget import mebibytes
from sluice.planner.plan import MemoryPlan
from sluice.planner.tower import FEATURE_BYTES, HOST, on_host, place_tower
from sluice.runtime.prompt_images import Encoding
from sluice.system import available_ram
from sluice.vision import Features, Picture, Vision

# A slice lasts about as long as the loop has worked on other requests since the last, within these bounds.
MIN_SLICE_SECONDS, MAX_SLICE_SECONDS = 0.02, 0.25

Pieces = Generator[None, None, Features]


class ImageEncoder:
    def __init__(
        self, vision: Vision, plan: MemoryPlan, backend: Backend, loop: Loop, threads: int | None
    ) -> None:
        self.vision, self._plan, self._backend, self._loop = vision, plan, backend, loop
        self._tower, self._threads = place_tower(vision, plan), threads
        self._pool = ThreadPoolExecutor(1, "sluice-images")
        self._lock = threading.Lock()  # It guards the next two.
        self._remembered: OrderedDict[bytes, Features] = OrderedDict()  # The least recently used is first.
        self._queued = 0
        self._closed, self._warned, self._sliced_at = False, set[str](), 0.0

    def start(self, picture: Picture) -> Encoding:
        """Return at once. The loop is woken when the encoding has its features or an error."""
        encoding = Encoding(picture, features=self._recall(picture))
        if encoding.features is None:
            with self._lock:
                self._queued += 1
            self._pool.submit(self._complete, encoding)
        return encoding

    def close(self) -> None:
        """Call it once the loop has ended every request. The thread ends after any slice that it is in."""
        self._closed = True
        self._pool.shutdown(wait=False)
        self.vision.unload()
        with self._lock:
            self._remembered.clear()

    def _complete(self, encoding: Encoding) -> None:
        try:
            if not encoding.cancelled:
                encoding.features = self._recall(encoding.picture) or self._encode_anywhere(encoding)
        except SluiceError as error:
            encoding.error = error
        except Exception as error:
            encoding.error = DeviceError(f"the vision tower failed ({one_line(repr(error))}); try again")
            encoding.error.__cause__ = error
        with self._lock:
            self._queued -= 1
            if self._closed or not (self._queued or self._tower.resident):
                self.vision.unload()
        self._loop.wake()

    def _encode_anywhere(self, encoding: Encoding) -> Features | None:
        """Other programs and models may have taken the VRAM that the plan left."""
        if self._tower.device != HOST:
            with suppress(CapacityError):
                if self.vision.loaded or self._loop.call(lambda _: self._free_vram()) >= self._tower.size:
                    return self._encode(encoding)
            self.vision.unload()
            self._tower = on_host(self.vision, self._plan)
        if not self.vision.loaded:
            self._check_ram()
        if self._plan.device == "cuda":
            with suppress(CapacityError):
                if self._has_room_for_a_layer(encoding.picture):
                    return self._encode_by_layers(encoding)
            self._warn(
                f"the vision tower of {self._plan.model} does not fit the card, so it runs on the CPU; lower "
                "--context to make room, or send a smaller image"
            )
        return self._encode(encoding)

    def _has_room_for_a_layer(self, picture: Picture) -> bool:
        size = self.vision.visiting_bytes(picture.rows, self._backend.device)
        if size is None or size > self._plan.budget - self._plan.total:
            return False
        return self._loop.call(lambda _: self._free_vram()) >= size

    def _encode_by_layers(self, encoding: Encoding) -> Features | None:
        try:
            return self._encode(encoding, self._backend.device)
        finally:
            self._loop.call(lambda _: self._free_vram())

    def _free_vram(self) -> int:
        """Hand back what PyTorch has cached, and return the bytes that are then free."""
        self._backend.fence()()
        return (self._backend.device_capacity() or 0) - self._backend.runtime_bytes()

    def _check_ram(self) -> None:
        tower = f"the vision tower of {self._plan.model}"
        size, weights = mebibytes(self._tower.size), self.vision.weight_bytes(HOST)
        if weights > (free := available_ram()):
            raise CapacityError(
                f"{tower} needs {mebibytes(weights)} MiB of RAM, but only {mebibytes(free)} MiB are free; "
                "close other programs, or lower --ram or --context"
            )
        if not self._tower.resident:
            self._warn(
                f"{tower} takes up to {size} MiB of RAM beyond the plan, so it is loaded anew whenever "
                "images come; raise --ram or lower --context to keep it"
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            with suppress(RuntimeWarning):  # A filter may turn it into an error.
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _encode(self, encoding: Encoding, card: torch.device | None = None) -> Features | None:
        """Return None if the encoding is cancelled. `card` is as for `Vision.encode`."""
        device, features = HOST if self._tower.device == HOST else self._backend.device, None
        in_turns = card is not None or device.type == self._plan.device or self._plan.placement is not None
        with closing(self.vision.encode(encoding.picture, device, self._threads, card)) as pieces:
            while features is None and not encoding.cancelled:
                features = self._loop.call(lambda _: self._slice(pieces)) if in_turns else self._slice(pieces)
        if features is not None:
            self._remember(encoding.picture, features)
        return features

    def _slice(self, pieces: Pieces) -> Features | None:
        now = time.perf_counter()
        deadline = now + min(MAX_SLICE_SECONDS, max(MIN_SLICE_SECONDS, now - self._sliced_at))
        try:
            while True:
                next(pieces)
                if self._tower.device != HOST:
                    self._backend.fence()()
                if time.perf_counter() >= deadline:
                    return None
        except StopIteration as end:
            return Features(end.value.embeddings.cpu(), end.value.deepstack.cpu())
        finally:
            self._sliced_at = time.perf_counter()

    def _recall(self, picture: Picture) -> Features | None:
        with self._lock:
            if picture.digest in self._remembered:
                self._remembered.move_to_end(picture.digest)
            return self._remembered.get(picture.digest)

    def _remember(self, picture: Picture, features: Features) -> None:
        """The latest image's features stay even if they are larger than their budget."""
        with self._lock:
            known = self._remembered
            known[picture.digest] = features
            while len(known) > 1 and sum(map(_size, known.values())) > FEATURE_BYTES:
                known.popitem(last=False)


def _size(features: Features) -> int:
    return features.embeddings.nbytes + features.deepstack.nbytes
