"""Decides where each request resumes, what it holds, and what it leaves for later ones."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from sluice.cache.groups import CacheGroups, SequenceState, Snapshot
from sluice.cache.keys import PrefixKey
from sluice.cache.kv import KvCache, KvSequence
from sluice.cache.pieces import Piece
from sluice.cache.prefixes import PrefixIndex
from sluice.cache.recurrent import RecurrentSequence
from sluice.kernels.step import MAX_TREE_TOKENS, PADDING, PAGE_TOKENS
from sluice.runtime.request import DueSnapshot, Request
from sluice.runtime.snapshot_points import plan_snapshots, turn_points


class CacheManager:
    """A request that is swapped out keeps all that it had, in RAM if need be, until nothing else can go."""

    def __init__(self, groups: CacheGroups, chunk_tokens: int) -> None:
        self.groups, self.cache, self._prefixes = groups, groups.kv, PrefixIndex(groups)
        self._step_tokens = max(chunk_tokens, 2 * MAX_TREE_TOKENS)  # Windows reserve no further ahead.
        self._sliding: set[SequenceState] = set()  # the states that hold pages of windows
        self._swapped: dict[Request, tuple[Snapshot, list[DueSnapshot]]] = {}
        # It is told each published key, and whether later prompts are likely to resume at its very end.
        self.on_publish: Callable[[PrefixKey, bool], None] = lambda key, resumable: None

    def held(self) -> tuple[int, int]:
        """Count the pages and the recurrent states that are in use but not published."""
        snapshots, slots, pages = self._prefixes.snapshots(), self.groups.slots, 0
        for number, cache in enumerate(self.groups.tables):
            published = {page for each in snapshots for page in each.tables[number].pages}
            pages += cache.pool.used - len(published)
        states = slots.pool.used - len({each.recurrent for each in snapshots}) if slots else 0
        return pages, states

    def prepare(self) -> bool:
        """Do a little of what would slow later requests. Return False if there is nothing to do."""
        return any(pool.pin_ahead() for pool in self.groups.pools)

    # A request's life

    def resume(self, request: Request, most: int | None = None) -> None:
        """Start the request at the longest prefix, of at `most` so many tokens, that it can continue from."""
        key = request.key()
        if found := self._prefixes.longest(key.head(request.skippable if most is None else most)):
            request.state = self.groups.restore(*found)
        self._plan_snapshots(request, key)

    def reserve_pages(self, request: Request, count: int) -> bool:
        state = request.state
        if not self._reserve(self.cache, state.kv, count):
            return False
        if not self.groups.windows:
            return True
        state.windows = state.windows or self.groups.start().windows
        self._sliding.add(state)
        pairs = zip(self.groups.windows, state.windows, strict=True)
        return all(self._reserve(cache, own, min(count, self._step_tokens)) for cache, own in pairs)

    def reserve(self, request: Request, count: int) -> bool:
        """Make all that `count` more tokens need writable, evicting if need be."""
        if not self.reserve_pages(request, count):
            return False
        return self.groups.slots is None or self._reserve_slot(request.state.recurrent)

    def chunk_end(self, request: Request) -> int | None:
        """Return where the request's next chunk must end, so that its recurrent state can be saved there."""
        return request.snapshots_due[0].position if self.groups.slots and request.snapshots_due else None

    def commit(self, request: Request, count: int) -> tuple[int, int]:
        """Accept a chain of `count` tokens, and return the source and target slots of its span."""
        before, slots, route = request.state.kv.length, self.groups.slots, (PADDING, PADDING)
        self.commit_pages(request, count)
        if slots:
            route = slots.route(request.state.recurrent)
            slots.commit(request.state.recurrent)
        while request.snapshots_due and request.snapshots_due[0].position <= request.state.kv.length:
            position, shared = request.snapshots_due.pop(0)
            # A window's snapshot ends on a page, which spares the request a copy of the page that it writes.
            length = position if slots else position // PAGE_TOKENS * PAGE_TOKENS
            self._publish(request, request.key(), length, shared=shared, lasting=True)
        if not slots and before < len(request.prompt) and request.publishes:
            whole = min(request.state.kv.length, len(request.prompt)) // PAGE_TOKENS * PAGE_TOKENS
            if whole > before:  # A prompt's pages serve other requests as soon as they are full.
                self._publish(request, request.key(), whole, passing=True)
        return route

    def commit_pages(self, request: Request, count: int) -> None:
        self.cache.commit(request.state.kv, count)
        for number, own in enumerate(request.state.windows):
            self.groups.windows[number].commit(own, count)

    def page_tables(self, request: Request, tokens: int | None = None) -> list[list[int]]:
        """Return a reserved span's page list and then each window's, as far as `tokens` or as all reach."""
        tables = [self.cache.page_table(request.state.kv, tokens)]
        for number, own in enumerate(request.state.windows):
            tables.append(self.groups.windows[number].page_table(own, tokens))
        if tokens is None:
            reach = min(map(len, tables))
            return [table[:reach] for table in tables]
        return tables

    def release(self, request: Request) -> None:
        self._sliding.discard(request.state)
        self.groups.release(request.state)
        request.state, request.snapshots_due = SequenceState(), []

    def swap_out(self, request: Request) -> None:
        """Release the request, but keep what it has committed for `swap_in`."""
        if length := request.state.kv.length:
            snapshot = self.groups.cut(self.groups.snapshot(request.state, length), length)
            self._swapped[request] = snapshot, request.snapshots_due
        self.release(request)

    def swap_in(self, request: Request) -> bool:
        """Give a request back what it had. Return False if it is not swapped out, or no longer."""
        if request not in self._swapped:
            return False
        snapshot, request.snapshots_due = self._swapped.pop(request)
        request.state = self.groups.restore(snapshot, snapshot.length)
        self.groups.release(snapshot)
        return True

    def retire(self, request: Request) -> None:
        """Release the request, swapped out or not, and publish what it may."""
        self.swap_in(request)
        if request.publishes and request.error is None and (length := request.state.kv.length):
            key = request.key()
            if self.groups.slots is None:
                self._publish(request, key, min(length, request.length))
            elif request.state_known and length <= len(key):  # The state cannot be cut back to fewer tokens.
                self._publish(request, key, length, lasting=True)
        self.release(request)

    def retract(self, request: Request, length: int) -> None:
        """Take back what the request has published beyond its first `length` tokens."""
        if request.publishes:
            self._prefixes.retract(request.key(), length)

    def evict(self, pages: int) -> bool:
        """Give up something that is idle, towards freeing `pages`. Return False if nothing is left."""
        return self._prefixes.evict(pages) or self._evict_swapped()

    # Moving a prefix to the host, and back

    def export(self, key: PrefixKey, pieces: Mapping[Piece, np.ndarray]) -> int:
        """Fill in pieces of `key` up to the first that is no longer cached, and return how many those are."""
        snapshot, length = self._prefixes.longest(key) or (None, 0)
        for count, (piece, out) in enumerate(pieces.items()):
            if snapshot is None or length < (len(key) if piece.table else piece.length):
                return count
            self.groups.export(snapshot, piece, torch.from_numpy(out))
        return len(pieces)

    def begin_restore(self, request: Request, length: int) -> bool:
        """Get a request that has just been admitted ready for the pieces of its first `length` tokens.

        It keeps its full pages of full attention. Until `finish_restore`, its state can only be released.
        This and `restore` return False if running requests leave no room.
        """
        state, groups = request.state, self.groups
        groups.release(SequenceState(KvSequence(), state.windows, state.recurrent))
        state.windows = [
            KvSequence([], (n := each.passed(length)) * PAGE_TOKENS, n) for each in groups.windows
        ]
        state.recurrent = RecurrentSequence()
        state.kv.length -= state.kv.length % PAGE_TOKENS  # Admission has made that page its own.
        empty = 0 if groups.layout.page_bytes[0] else length - length % PAGE_TOKENS - state.kv.length
        if has_room := self._reserve(self.cache, state.kv, empty):
            self.cache.commit(state.kv, empty)
        return has_room

    def restore(self, request: Request, pieces: Mapping[Piece, np.ndarray]) -> bool:
        state, slots = request.state, self.groups.slots
        for piece, content in pieces.items():
            pages, recurrent = self.groups.divide(piece, torch.from_numpy(content))
            for table, page in pages.items():
                cache, own = self.groups.tables[table], state.tables[table]
                if not self._reserve(cache, own, count := piece.length - own.length):
                    return False
                cache.append(own, count, page)
            if slots and len(recurrent):
                if not self._reserve_slot(state.recurrent):
                    return False
                slots.pool.write(state.recurrent.target, recurrent)
                slots.commit(state.recurrent)
        return True

    def finish_restore(self, request: Request) -> None:
        key = request.key()
        self._plan_snapshots(request, key)
        if request.publishes:
            self._publish(request, key, request.state.kv.length, lasting=not self.groups.resumes_anywhere)

    def _plan_snapshots(self, request: Request, key: PrefixKey) -> None:
        if not self.groups.resumes_anywhere:
            self._prefer(request, key)
            if request.keep_prefix:
                branch_point = self._prefixes.branch_point(key.head(len(request.prompt) - 1))
                request.snapshots_due = plan_snapshots(request, branch_point)

    def _reserve(self, cache: KvCache, own: KvSequence, count: int) -> bool:
        """Pages that windows have passed are kept until they are needed, as they let more prefixes resume."""
        while not cache.reserve(own, count):
            if cache.window and self._slide():
                continue
            shortfall = cache.shortfall(own, count)
            if shortfall.hopeless or not self.evict(shortfall.items):
                return False
        return True

    def _slide(self) -> bool:
        windows = self.groups.windows
        slid = [
            cache.slide(own)
            for state in self._sliding
            for cache, own in zip(windows, state.windows, strict=True)
        ]
        return any(slid) or self._prefixes.slide()

    def _reserve_slot(self, state: RecurrentSequence) -> bool:
        slots = self.groups.slots
        while slots and not slots.reserve(state):
            hopeless = slots.shortfall(state).hopeless
            if hopeless or not (self._prefixes.evict_for(state) or self._evict_swapped()):
                return False
        return True

    def _evict_swapped(self) -> bool:
        """The request that was swapped out first is the last in the queue, so it goes first."""
        if (request := next(iter(self._swapped), None)) is not None:
            self.retire(request)
        return request is not None

    def _publish(
        self,
        request: Request,
        key: PrefixKey,
        length: int,
        *,
        shared: bool = False,
        lasting: bool = False,
        passing: bool = False,
    ) -> None:
        """Publish the first `length` tokens of the request, whose whole key is `key`.

        A `passing` prefix is only as far as its prompt has been read.
        """
        head = key.head(length)
        self.on_publish(head, not passing)
        if self.groups.resumes_anywhere:
            self._prefixes.publish(head, request.state)
            return
        identity = None if shared else min(turn_points(request))
        self._prefixes.publish(head, request.state, identity, lasting=lasting)
        self._prefer(request, key)

    def _prefer(self, request: Request, key: PrefixKey) -> None:
        self._prefixes.prefer(key, [*turn_points(request), request.state.kv.length])
