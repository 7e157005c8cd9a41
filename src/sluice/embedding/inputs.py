"""Turns texts into the token sequences that a model embeds or scores, and packs those into steps."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import tokenizers

from sluice.errors import ContextError, InputError, ModelError
from sluice.text.tokenizer.tokenizer import check_characters

FIRST_TRY_CHARACTERS = 8  # the characters of a long text that are tokenized first, for each token that fits
UNSETTLED_TOKENS = 128  # Cutting a text changes no more than this many of the tokens before the cut.


class Input(NamedTuple):
    tokens: np.ndarray
    second: int  # the index from which tokens have the second type


@dataclass(frozen=True)
class Frame:
    """The special tokens around a text, or around and between the two of a pair."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    typed: bool = False  # whether a pair's second text has a token type of its own

    @staticmethod
    def of(backend: tokenizers.Tokenizer, *, pair: bool) -> "Frame":
        """Return what the tokenizer's own post-processor adds."""
        probe, runs = backend.encode("a", "a" if pair else None), list[list[int]]([[]])
        for at, (token, special) in enumerate(zip(probe.ids, probe.special_tokens_mask, strict=True)):
            if special:
                runs[-1].append(token)
            elif at == 0 or probe.special_tokens_mask[at - 1]:
                runs.append([])
        if len(runs) != 2 + pair:
            raise ModelError("the model's tokenizer does not mark off its texts; use the model's own")
        return Frame(runs[0], runs[1] if pair else (), runs[-1], any(probe.type_ids))

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


@dataclass(frozen=True)
class Framer:
    """It keeps no state, so any thread may use it."""

    backend: tokenizers.Tokenizer
    frame: Frame
    vocabulary: int
    context: int
    lowercase: bool
    remedy: str = ""  # a further remedy for an input that is too long

    def __post_init__(self) -> None:
        if self.room < 1 + bool(self.frame.between):
            raise InputError(
                f"context is {self.context}, but the model adds {self.frame.size} tokens of its own to each "
                "input; give more"
            )

    @property
    def room(self) -> int:
        return self.context - self.frame.size

    def encode(self, text: str, *, special: bool) -> list[int]:
        [tokens] = self._tokenize([text])
        return [*self.frame.before, *tokens, *self.frame.after] if special else tokens

    def starts(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize texts. Of one that cannot fit, only so much is tokenized as shows that."""
        enough = self.room + UNSETTLED_TOKENS
        length = FIRST_TRY_CHARACTERS * enough
        found = self._tokenize([text[:length] for text in texts])
        while rest := [
            at for at, text in enumerate(texts) if len(text) > length and len(found[at]) <= enough
        ]:
            length *= 4
            for at, tokens in zip(rest, self._tokenize([texts[at][:length] for at in rest]), strict=True):
                found[at] = tokens
        return found

    def single(self, what: str, tokens: list[int], truncate: bool) -> Input:
        if len(tokens) > self.room and not truncate:
            raise self._too_long(what)
        return self._input(what, [*self.frame.before, *tokens[: self.room], *self.frame.after])

    def pair(self, what: str, first: list[int], second: list[int], truncate: bool) -> Input:
        """Truncation takes from the longer text until the two are of one length, and then from both."""
        if len(first) + len(second) > self.room:
            if not truncate:
                raise self._too_long(what)
            half = (self.room + (len(first) > len(second))) // 2
            first = first[: max(half, self.room - len(second))]
            second = second[: self.room - len(first)]
        start = [*self.frame.before, *first, *self.frame.between]
        return self._input(
            what, [*start, *second, *self.frame.after], len(start) if self.frame.typed else None
        )

    def given(self, what: str, tokens: list[int], truncate: bool) -> Input:
        """Take token ids as they are. Truncation keeps any special tokens at their end."""
        if len(tokens) > self.context:
            if not truncate:
                raise self._too_long(what)
            after = list(self.frame.after)
            kept = after if tokens[len(tokens) - len(after) :] == after else []
            tokens = tokens[: self.context - len(kept)] + kept
        return self._input(what, tokens)

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        for text in texts:
            check_characters(text)
        texts = [text.lower() for text in texts] if self.lowercase else texts
        return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _input(self, what: str, tokens: list[int], second: int | None = None) -> Input:
        if not tokens:
            raise InputError(f"{what} has no tokens; leave it out")
        if max(tokens) >= self.vocabulary:
            spelling = self.backend.id_to_token(max(tokens))
            raise InputError(f"{what} holds {spelling!r}, a token that has no embedding; leave that out")
        return Input(np.array(tokens, np.int32), len(tokens) if second is None else second)

    def _too_long(self, what: str) -> ContextError:
        return ContextError(
            f"{what} is longer than the model's context of {self.context:,} tokens; "
            f"split it{self.remedy} or ask for truncation"
        )


def packed(lengths: Sequence[int], rows: int) -> Iterator[list[int]]:
    """Yield the indices of each step's sequences. A step takes the longest that still fit its `rows`.

    A sequence that is longer than that has a step to itself.
    """
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        step = [waiting.pop()]
        room = rows - lengths[step[0]]
        while fitting := bisect_right(waiting, room, key=lengths.__getitem__):
            step.append(waiting.pop(fitting - 1))
            room -= lengths[step[-1]]
        yield step


def in_steps(inputs: Iterator[Input], rows: int, at_once: int | None) -> Iterator[dict[int, Input]]:
    """Yield each step's inputs by their numbers. They are read and packed `at_once`, or else all together."""
    numbered, waiting = enumerate(inputs), list[tuple[int, Input]]()
    while more := list(islice(numbered, at_once)):
        waiting += more
        steps = packed([len(each.tokens) for _, each in waiting], rows)
        *full, waiting = [[waiting[index] for index in step] for step in steps]
        yield from map(dict, full)
    if waiting:
        yield dict(waiting)
