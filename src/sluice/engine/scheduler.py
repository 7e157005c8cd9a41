"""Decides which tokens each step holds. It touches no tensor.

While every running request decodes, each may get a tree of drafts. Otherwise those that decode get their
token first. Short prompts come next, and chunks of long ones fill the rest of the step, which is kept small
while others wait for their tokens. Every third step starts with the oldest prompt, so that none starves.
When pages run out, cached prefixes go first, and then the youngest request waits. Beside a card both move
to RAM; otherwise, or once that is full too, they are computed again.

An image whose rows all see each other is one span, and shares its step only with such images and with
decoding requests. Requests with different adapters take turns, a step at a time.
"""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import filterfalse

from sluice.engine.prompt_cache import PromptCache
from sluice.engine.status import Status
from sluice.kernels.step import PAGE_TOKENS, Span, sampled_token
from sluice.runtime.cache_manager import CacheManager
from sluice.runtime.request import Assignment, FinishReason, Request
from sluice.speculate.speculator import Speculator

BUSY_SHARE = 4  # While any request decodes, a step uses one part in this many of the largest size.
MIN_BUSY_TOKENS = 64
MAX_OVERTAKEN = 2  # After short prompts have gone first in this many steps, the oldest prompt does.
MIN_SHARED_TOKENS = 2 * PAGE_TOKENS  # A shared prefix this long is worth waiting for.


@dataclass(frozen=True)
class Schedule:
    """With a `tree_size` above 1, each span stands for a tree of up to that many rows, made on the device."""

    assignments: list[Assignment]
    tree_size: int = 1


class Scheduler:
    def __init__(
        self,
        memory: CacheManager,
        slots: int,
        chunk_tokens: int,
        on_admit: Callable[[Request, int], None],
        cut_multiple: int = 1,
        speculator: Speculator | None = None,
        min_unsampled: float = math.inf,
        prompt_cache: PromptCache | None = None,
    ) -> None:
        """`on_admit` is told each request that takes a slot, and the slot. See `Backend.cut_multiple`.

        Some models run fewer layers in a step that samples nothing. A prompt's last chunk is then cut just
        before its end, if it has at least `min_unsampled` tokens.
        """
        self._min_unsampled, self.prompt_cache = min_unsampled, prompt_cache
        self._cut_multiple, self._speculator = cut_multiple, speculator
        self._memory, self._chunk_tokens, self._on_admit = memory, chunk_tokens, on_admit
        self._free_slots = list(reversed(range(slots)))
        self._too_long: Request | None = None  # It is not tried again until a running request leaves.
        self._slots, self._preemptions, self._steps = slots, 0, 0
        self._overtaken, self._last_steps = Counter[int](), Counter[int]()  # by adapter
        self._held_back = False
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    @property
    def awaits_other_threads(self) -> bool:
        """Whether a request waits for a mask or an input, so that an empty step need not be tried at once."""
        return self._held_back or any(request.mask_job or request.awaits_input for request in self.running)

    def status(self) -> Status:
        cache, slots, (pages, states) = self._memory.cache, self._memory.groups.slots, self._memory.held()
        return Status(
            running=len(self.running),
            waiting=len(self.waiting),
            max_batch=self._slots,
            total_pages=cache.total_pages,
            used_pages=cache.pool.on_device,
            held_pages=pages,
            held_states=states,
            preemptions=self._preemptions,
            ram_pages=cache.pool.in_ram,
            ram_states=slots.pool.in_ram if slots else 0,
            spilled_pages=cache.pool.spilled,
            restored_pages=cache.pool.restored,
        )

    def schedule(self, *, step_in_flight: bool) -> Schedule:
        """Return the next step. Its chains are already committed, as a chain is always accepted whole."""
        for request in [*self.running, *self.waiting]:
            if request.cancelled:
                self.finish(request, "cancelled")
            elif request.awaits_images and request.images and (error := request.images.error):
                request.error = error
                self.finish(request, "cancelled")
        waits = step_in_flight or any(request.awaits_mask for request in self.running)
        ready = [request for request in self.running if self._can_advance(request)]
        while not ready and not waits and not all(request.awaits_input for request in self.running):
            self._preempt(self.running[-1])
            ready = [request for request in self.running if self._can_advance(request)]
        self._held_back = False
        if self._free_slots and self.waiting:
            ready += filter(self._can_advance, self._admit_waiting())

        adapter = min((request.adapter for request in ready), key=self._last_steps.__getitem__, default=0)
        decoding, reading, busy = list[Request](), list[Request](), False
        for request in ready:
            decodes = request.state.kv.length >= len(request.prompt) and self._outstanding(request) == 1
            busy |= decodes
            if request.adapter == adapter:
                (decoding if decodes else reading).append(request)
        trees = self._take_trees(decoding) if decoding and not reading else None
        if not trees and any(request.unsettled for request in self.running):
            return Schedule([])  # A chain must know where it starts.
        self._last_steps[adapter] = self._steps = self._steps + 1
        return trees or Schedule(self._take_chains(decoding, reading, adapter, busy=busy))

    def use_idle_moment(self) -> bool:
        return self._memory.prepare()

    def settle(self, request: Request) -> None:
        """Commit one more row of the path that a tree has accepted."""
        request.unsettled -= 1
        self._memory.commit_pages(request, 1)

    def finish(self, request: Request, reason: FinishReason) -> None:
        if request.slot is None:
            self.waiting.remove(request)
        else:
            self._vacate(request)
        self._memory.retire(request)
        unfinished, request.long_spans = request.long_spans, []
        if unfinished and request.dropped:
            self._memory.retract(request, min(span.past for span in unfinished))
        request.end(reason)

    def restart(self, request: Request) -> None:
        """Forget what the device holds for a running request. It is computed again from its known tokens."""
        self._vacate(request)
        self._memory.release(request)
        request.unseen = request.unsettled = 0
        request.restarted = True
        self.waiting.appendleft(request)

    def requeue(self, request: Request, *, needs_room: bool) -> None:
        """Admit a request anew after a failed fetch. If it `needs_room`, another must leave first."""
        self._vacate(request)
        self.waiting.appendleft(request)
        self._too_long = request if needs_room and self.running else None

    def abandon(self, error: BaseException) -> None:
        """End every running request, and forget the cached prefixes, which the same steps have written."""
        for request in list(self.running):
            request.error = error
            self.finish(request, "cancelled")
        while self._memory.evict(self._memory.cache.total_pages):
            pass

    @staticmethod
    def _outstanding(request: Request) -> int:
        return len(request.prompt) + len(request.generated) + request.unseen - request.state.kv.length

    def _can_advance(self, request: Request) -> bool:
        coming = request.unseen + (request.unsettled > 0)
        if request.fetching:
            return False
        if request.images:  # It waits for a whole chunk's, so that no cut depends on the tower's speed.
            start = request.state.kv.length
            request.awaits_images = not request.images.prepare(start, start + self._chunk_tokens)
        if request.awaits_images:
            return False
        if request.awaits_mask or (coming and len(request.generated) + coming >= request.max_tokens):
            return False
        return self._outstanding(request) > 0 and self._memory.reserve(request, self._to_reserve(request))

    def _to_reserve(self, request: Request) -> int:
        """Count the tokens to reserve: all that are left, but a chunk at a time beyond the device's pages."""
        room = self._memory.cache.total_pages * PAGE_TOKENS - request.state.kv.length
        return min(self._outstanding(request), max(room, self._chunk_tokens))

    def _admit_waiting(self) -> Iterator[Request]:
        leaders = [request for request in self.running if request.state.kv.length < len(request.prompt)]
        for request in list(self.waiting):
            may_follow = request.reuse_prefix and not request.scores_prompt
            if may_follow and any(_leads(leader, request) for leader in leaders):
                continue
            if not self._admit(request):
                return
            self.waiting.remove(request)
            leaders.append(request)
            yield request

    def _admit(self, request: Request) -> bool:
        if not self._free_slots or request is self._too_long:
            return False
        if self.prompt_cache and self.prompt_cache.holds_back(request):
            self._held_back = True
            return False
        swapped_in = self._memory.swap_in(request)
        if request.reuse_prefix and not swapped_in and not self._resume(request):
            return False
        if not self._memory.reserve_pages(request, self._to_reserve(request)):
            (self._memory.swap_out if swapped_in else self._memory.release)(request)
            self._too_long = request
            return False
        if not swapped_in:
            request.note_resumed()
            if self.prompt_cache and request.reuse_prefix:
                self.prompt_cache.fetch(request)
        request.slot = self._free_slots.pop()
        self.running.append(request)
        self._on_admit(request, request.slot)
        return True

    def _resume(self, request: Request) -> bool:
        """Resume from no span that may yet be dropped. Return False if such a span is worth waiting for."""
        self._memory.resume(request)
        length = sure = request.state.kv.length
        for other in (*self.running, *self.waiting):
            if other.long_spans and other.publishes and other.key().agrees_until(request.key(), length):
                sure = min(sure, *(span.past for span in other.long_spans))
        if sure < length:
            self._memory.release(request)
            if length - sure >= MIN_SHARED_TOKENS:
                return False
            self._memory.resume(request, sure)
        return True

    def _preempt(self, request: Request) -> None:
        self._preemptions += 1
        self._vacate(request)
        (self._memory.swap_out if self._memory.cache.pool.spills else self._memory.retire)(request)
        self.waiting.appendleft(request)

    def _vacate(self, request: Request) -> None:
        assert request.slot is not None
        if self._speculator:
            self._speculator.pending_rows.flush()
        if request.fetching:
            request.fetching = False
            self._memory.release(request)
        self._free_slots.append(request.slot)
        self.running.remove(request)
        request.slot, self._too_long = None, None

    def _take_trees(self, ready: list[Request]) -> Schedule | None:
        if not self._speculator or (size := self._speculator.tree_size(ready)) == 1:
            return None
        for request in ready:
            state = request.state.recurrent  # It must be updated in place, since a tree may be left empty.
            if state.source != state.target or not self._memory.reserve(request, request.unsettled + size):
                return None
        assignments = []
        for request in ready:
            request.unsettled += size
            source, target = self._memory.commit(request, 0)
            pages, *windows = self._memory.page_tables(request)
            assignments.append((request, Span([0], 0, pages, request.slot, None, source, target, windows)))
        return Schedule(assignments, size)

    def _take_chains(
        self, decoding: list[Request], reading: list[Request], adapter: int, *, busy: bool
    ) -> list[Assignment]:
        room = self._chunk_tokens
        if busy:
            room = min(room, max(room // BUSY_SHARE, len(decoding) + MIN_BUSY_TOKENS))
        lengths = (1, room // 2)
        oldest, overdue = reading[:1], self._overtaken[adapter] >= MAX_OVERTAKEN
        reading = sorted(reading, key=lambda request: bisect_left(lengths, self._outstanding(request)))
        if overdue:
            reading.sort(key=lambda request: request not in oldest)
        self._overtaken[adapter] = 0 if overdue or not reading else self._overtaken[adapter] + 1
        if reading and _two_way_rows(reading[0]):
            return self._take_two_way(decoding, reading, room)
        assignments = [(request, self._take_span(request, 1)) for request in decoding[:room]]
        room -= len(assignments)
        for request in filterfalse(_two_way_rows, reading):
            urgent = not assignments or (overdue and request in oldest)
            may_skip = request.max_tokens > 0 and not any(span.slot is not None for _, span in assignments)
            if count := self._span_length(request, room, urgent=urgent, may_skip=may_skip):
                span = self._take_span(request, count)
                assignments.append((request, span))
                room -= len(span.tokens)
        return assignments

    def _take_two_way(self, decoding: list[Request], reading: list[Request], room: int) -> list[Assignment]:
        """The first image is taken even if that leaves no row for a request that decodes."""
        counts = {reading[0]: (first := _two_way_rows(reading[0]))}
        counts |= dict.fromkeys(decoding[: self._chunk_tokens - first], 1)
        for request in reading[1:]:
            if 0 < (count := _two_way_rows(request)) <= room - sum(counts.values()):
                counts[request] = count
        return [(request, self._take_span(request, count)) for request, count in counts.items()]

    def _span_length(self, request: Request, room: int, *, urgent: bool, may_skip: bool) -> int:
        """Choose a chunk's length. A cut falls where the answer does not depend on how short `room` was."""
        end = self._memory.chunk_end(request)
        if request.images and (image := request.images.causal_end(request.state.kv.length)) is not None:
            end = min(image, end or image)
        wanted = self._outstanding(request) if end is None else end - request.state.kv.length
        if may_skip and end is None and self._min_unsampled <= wanted <= room:
            room = wanted - 1
        if wanted <= room or self._cut_multiple == 1:
            return min(wanted, room)
        return max(0, min(room, wanted - 2)) // self._cut_multiple * self._cut_multiple or room * urgent

    def _take_span(self, request: Request, count: int) -> Span:
        assert request.slot is not None
        past, outstanding = request.state.kv.length, self._outstanding(request)
        if request.unseen:
            tokens = [sampled_token(request.slot)]
        elif past >= len(request.prompt):
            tokens = request.generated[past - len(request.prompt) :][:count]
        else:
            tokens = (request.prompt[past : past + count] + request.generated)[:count]
        samples = count == outstanding and request.max_tokens > 0
        request.unseen += samples
        source, target = self._memory.commit(request, count)
        pages, *windows = self._memory.page_tables(request, past + count)
        return Span(tokens, past, pages, request.slot if samples else None, None, source, target, windows)


def _two_way_rows(request: Request) -> int:
    return request.images.two_way_rows(request.state.kv.length) if request.images else 0


def _leads(leader: Request, follower: Request) -> bool:
    """Say whether the leader is about to compute, and publish, a stretch of the follower's prompt."""
    end = min(leader.state.kv.length + MIN_SHARED_TOKENS, len(leader.prompt) - 1)
    if end < max(MIN_SHARED_TOKENS, leader.state.kv.length + 1) or not leader.publishes:
        return False
    return leader.prompt_key.agrees_until(follower.prompt_key, end)
