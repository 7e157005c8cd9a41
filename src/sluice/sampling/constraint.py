"""Decides which tokens an answer may take next, under a grammar, a reasoning budget and `min_tokens`."""

import copy
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from sluice.errors import InputError
from sluice.sampling.grammar import Grammar
from sluice.sampling.masks import ALLOW_ALL, pack_mask
from sluice.sampling.schemas import excerpt

MAX_MASK_THREADS = 12
MAX_BLANK_TOKENS = 2  # the most newline tokens between the reasoning and the answer


@dataclass(frozen=True)
class Preamble:
    """The reasoning that may come before an answer. The grammar applies to it only if `in_grammar`."""

    opener: bytes
    closer: bytes
    open: bool  # The prompt has already opened it.
    spell: Callable[[int], bytes]
    opener_token: int | None = None  # Under a grammar, only this token can open it.
    may_stop: bool = True  # The turn may end inside it.
    budget: int | None = None  # After this many tokens of it, the `closing` tokens are forced.
    closing: tuple[int, ...] = ()
    in_grammar: bool = False  # The grammar spells it out, so that only its budget is left to enforce.


class Constraint:
    """One answer's state under its grammar, reasoning budget and minimum length."""

    def __init__(
        self,
        vocabulary: int,
        stops: Collection[int],
        grammar: Grammar | None = None,
        preamble: Preamble | None = None,
        min_tokens: int = 0,
    ) -> None:
        self._recompile: Callable[[], Any] | None = None
        self._rules = vocabulary, stops, grammar, preamble, min_tokens
        self.matcher = grammar.new_matcher() if grammar else None
        self._vocabulary, self._preamble, self._min_tokens = vocabulary, preamble, min_tokens
        self._all_but_stops = ~pack_mask(sorted(stops), vocabulary) if stops else ALLOW_ALL
        self._blanks = grammar.blanks if grammar else []
        self.forces_little = bool(grammar and grammar.forces_little)
        self._seen = self._reasoned = self._blanks_left = 0
        self.reasoning = preamble is not None and preamble.open
        self._may_reason = preamble is not None
        self._text = b""  # This may be the start of the opener or, while reasoning, of the closer.
        self._detours: list[int] = []  # These tokens may come before the grammar's first.
        self._in_grammar = bool(grammar and preamble and preamble.in_grammar)
        if self._in_grammar:
            self._blanks = []
        elif grammar and preamble and not preamble.open and preamble.opener_token is not None:
            self._detours = [preamble.opener_token]

    @property
    def matching(self) -> bool:
        """Whether a grammar decides the next token."""
        return self.matcher is not None and (self._in_grammar or not self.reasoning)

    def binds(self, length: int, lookahead: int) -> bool:
        """Returns whether an answer of `length` tokens may need a mask within `lookahead` more tokens."""
        budget = self._preamble.budget if self._preamble and self._may_reason else None
        near_budget = budget is not None and length + lookahead >= budget
        return self.matcher is not None or length < self._min_tokens or near_budget

    def advance(self, answer: Sequence[int]) -> None:
        """Consumes the tokens of `answer` that have not been seen yet."""
        if self._recompile:
            self.matcher, self._recompile = self._recompile(), None
        for token in answer[self._seen :]:
            self.push(token)

    def push(self, token: int) -> None:
        self._seen += 1
        if self.matcher is not None and self._in_grammar:
            self.matcher.consume_token(token)
        if self.reasoning:
            self._reason(token)
        elif self.matcher is None or self._in_grammar:
            self._watch_for_opener(token)
        elif token not in self._detours:
            self._detours = []
            self.matcher.consume_token(token)
        elif self._blanks_left:
            self._blanks_left -= 1
            self._detours = self._detours if self._blanks_left else []
        else:
            self.reasoning = True

    def afresh(self) -> "Constraint":
        """Returns a new constraint at the start of the answer, for when a thread is stuck in this one.

        That thread holds the matcher's lock, so the first `advance` compiles the grammar again.
        """
        fresh, grammar = type(self)(*self._rules), self._rules[2]
        fresh._recompile = grammar.compile_again if grammar else None
        return fresh

    def fork(self) -> "Constraint":
        """Returns a copy in the same state, which can advance without changing this constraint."""
        twin = copy.copy(self)
        twin.matcher = None if self.matcher is None else self.matcher.deep_copy()
        return twin

    def finish_mask(self, mask: np.ndarray) -> None:
        """Turns the row that `compute_masks` wrote into this step's final mask."""
        if self.matcher is not None and self.matcher.is_error():
            mask[:] = ALLOW_ALL
            problem = excerpt(self.matcher.get_error())
            raise InputError(f"the schema or grammar failed in mid-answer ({problem}); simplify it")
        if self.reasoning and self._in_grammar:
            # Inside a character the grammar forbids the closing, which then waits.
            if (allowed := mask & self._reasoning_mask()).any():
                mask[:] = allowed
        elif self.reasoning:
            mask[:] = self._reasoning_mask()
        elif self._detours:
            mask |= pack_mask(self._detours, self._vocabulary)
        # A grammar that is complete allows nothing but a stop token, and then outranks the minimum.
        if self._seen < self._min_tokens and (going_on := mask & self._all_but_stops).any():
            mask[:] = going_on

    def _reasoning_mask(self) -> np.ndarray | int:
        preamble = self._preamble
        assert preamble is not None
        if preamble.budget is not None:
            over = self._reasoned - preamble.budget
            if 0 <= over < len(preamble.closing):
                return pack_mask([preamble.closing[over]], self._vocabulary)
        return ALLOW_ALL if preamble.may_stop else self._all_but_stops

    def _watch_for_opener(self, token: int) -> None:
        if self._preamble and self._may_reason:
            text, opener = (self._text + self._preamble.spell(token)).lstrip(), self._preamble.opener
            self.reasoning = text.startswith(opener)
            self._may_reason = self.reasoning or opener.startswith(text)
            self._text = b"" if self.reasoning else text

    def _reason(self, token: int) -> None:
        assert self._preamble is not None
        text = self._text + self._preamble.spell(token)
        self._text = text[-len(self._preamble.closer) :]
        is_due = self._in_grammar and self._reasoned == self._preamble.budget
        self._reasoned += not is_due or token == self._preamble.closing[0]
        if self._preamble.closer in text:
            self.reasoning = self._may_reason = False
            self._detours, self._blanks_left = self._blanks, MAX_BLANK_TOKENS


def compute_masks(constraints: dict[int, Constraint], masks: np.ndarray) -> None:
    """Writes each matcher's mask into the row that its key names, releasing the GIL once for all of them."""
    bound = [
        (constraint.matcher, row)
        for row, constraint in constraints.items()
        if constraint.matcher is not None and constraint.matching and not constraint.matcher.is_error()
    ]
    if len(bound) == 1:
        matcher, row = bound[0]
        matcher.unsafe_compute_mask_ptr(masks[row].ctypes.data, masks[row].nbytes)
    elif bound:
        # Forced text is tokenized by a call into Python, for which a thread of the pool would wait for the
        # GIL. A matcher keeps what this finds. It holds the GIL, so other grammars could stall every thread.
        for matcher, row in bound:
            if constraints[row].forces_little:
                matcher.compute_ff_tokens()
        _executor(os.getpid()).unsafe_compute_mask_ptr(bound, masks.ctypes.data, masks[0].nbytes, len(masks))


@cache
def _executor(process: int) -> Any:
    """Returns the thread pool of this process. Each has its own, because threads do not survive `fork`."""
    import llguidance

    return llguidance.LLExecutor(min(MAX_MASK_THREADS, os.cpu_count() or 1))
