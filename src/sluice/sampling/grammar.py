"""Holds answers to a grammar, with masks that llguidance computes while the model's layers run."""

import copy
import json
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from sluice.errors import InputError
from sluice.sampling.masks import ALLOW_ALL, pack_mask
from sluice.sampling.schemas import Form, excerpt

MAX_MASK_THREADS = 12
MAX_BLANK_TOKENS = 2  # between the reasoning and the answer


@dataclass(frozen=True)
class Preamble:
    """Reasoning, which no grammar binds. Without `opener`, a token, the prompt has begun it."""

    closer: bytes
    opener: int | None = None


class GrammarVocabulary:
    def __init__(
        self,
        tokens: list[bytes],
        controls: Collection[int],
        stops: Collection[int],
        encode: Callable[[str], list[int]],
    ) -> None:
        """A grammar can name `controls` only by id. `encode` gives the model's usual tokens for some text."""
        import llguidance

        if not stops:
            raise InputError(
                "the model has no stop token, so a grammar could not end its answer; use another"
            )
        special = {*controls, *stops}
        spelling = _Spelling(tokens, special, min(stops), encode)
        self.tokens = tokens
        self.native = llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelling), eos_token=sorted(stops))
        self.all_but_stops = ~pack_mask(sorted(stops), len(tokens))
        self.blanks = [index for index, token in enumerate(tokens) if token in (b"\n", b"\n\n")]


class _Spelling:
    """The vocabulary as `llguidance.TokenizerWrapper` takes it."""

    bos_token_id = None

    def __init__(
        self, tokens: list[bytes], special: set[int], stop: int, encode: Callable[[str], list[int]]
    ) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = tokens, sorted(special), stop
        self._encode = encode
        self._ids = {token: index for index, token in enumerate(tokens) if token and index not in special}
        self._longest = max(map(len, self._ids))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens of exactly these bytes. A tokenizer may add a space or normalize; then the longest fit."""
        ids = self._encode(data.decode(errors="replace"))
        if b"".join(self.tokens[index] for index in ids) == data:
            return ids
        ids = []
        while data:
            size = next((size for size in range(self._longest, 0, -1) if data[:size] in self._ids), 0)
            if not size:
                break
            ids.append(self._ids[data[:size]])
            data = data[size:]
        return ids


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, vocabulary: GrammarVocabulary, forms: list[Form], preamble: Preamble | None) -> None:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        source = json.dumps({"grammars": forms})
        self.matcher = llguidance.LLMatcher(vocabulary.native, source, log_level=0, limits=limits)
        self.matcher.compute_bitmask()  # some faults show only now
        if self.matcher.is_error():
            problem = excerpt(self.matcher.get_error())
            raise InputError(f"the schema or grammar cannot be used ({problem}); correct or simplify it")
        self._vocabulary, self._preamble = vocabulary, preamble
        self._seen = 0
        self.reasoning = preamble is not None and preamble.opener is None
        self._reasoning_tail = b""
        # Tokens that may come before the grammar's first.
        self._detours = [] if preamble is None or preamble.opener is None else [preamble.opener]
        self._blanks_left = 0

    def advance(self, answer: Sequence[int]) -> None:
        """Catch up with the answer so far."""
        for token in answer[self._seen :]:
            self.push(token)

    def push(self, token: int) -> None:
        self._seen += 1
        if self.reasoning:
            self._reason(token)
        elif token not in self._detours:
            self._detours = []
            self.matcher.consume_token(token)
        elif self._blanks_left:
            self._blanks_left -= 1
            self._detours = self._detours if self._blanks_left else []
        else:
            self.reasoning = True

    def fork(self) -> "Constraint":
        """The same place, from which an answer can go on without touching this one."""
        twin = copy.copy(self)
        twin.matcher = self.matcher.deep_copy()
        return twin

    def finish_mask(self, mask: np.ndarray) -> None:
        """Turn the matcher's mask into this step's."""
        if self.matcher.is_error():
            mask[:] = ALLOW_ALL
            problem = excerpt(self.matcher.get_error())
            raise InputError(f"the schema or grammar failed in mid-answer ({problem}); simplify it")
        if self.reasoning:
            mask[:] = self._vocabulary.all_but_stops
        elif self._detours:
            mask |= pack_mask(self._detours, len(self._vocabulary.tokens))

    def _reason(self, token: int) -> None:
        assert self._preamble is not None
        text = self._reasoning_tail + self._vocabulary.tokens[token]
        self._reasoning_tail = text[-len(self._preamble.closer) :]
        if self._preamble.closer in text:
            self.reasoning, self._detours, self._blanks_left = (
                False,
                self._vocabulary.blanks,
                MAX_BLANK_TOKENS,
            )


def compute_masks(constraints: dict[int, Constraint], masks: np.ndarray) -> None:
    """Write each matcher's mask into the row of its key. Several take one release of the GIL between them."""
    bound = [
        (constraint.matcher, row)
        for row, constraint in constraints.items()
        if not (constraint.reasoning or constraint.matcher.is_error())
    ]
    if len(bound) == 1:
        matcher, row = bound[0]
        matcher.unsafe_compute_mask_ptr(masks[row].ctypes.data, masks[row].nbytes)
    elif bound:
        _executor().unsafe_compute_mask_ptr(bound, masks.ctypes.data, masks[0].nbytes, len(masks))


@cache
def _executor() -> Any:
    import llguidance

    return llguidance.LLExecutor(min(MAX_MASK_THREADS, os.cpu_count() or 1))
