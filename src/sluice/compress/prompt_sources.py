"""Finds the long parts of a conversation, a text or a list of token ids, and replaces them by short ones."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from sluice.compress.prompt_parts import Division, Kind, Passage, Stretch, divide, raw_passages, reasoning_end
from sluice.text import Tokenizer
from sluice.text.template.chat_prompt import ChatPrompt
from sluice.text.template.messages import PART_SEPARATOR, checked_message

SAMPLE_CHARACTERS = 256
_KINDS = {"system": Kind.FIXED, "user": Kind.USER, "assistant": Kind.ASSISTANT}
_REASONING = "reasoning_content"


class Source(ABC):
    @property
    @abstractmethod
    def division(self) -> Division: ...

    @abstractmethod
    def rebuilt(self, parts: Sequence[str]) -> str | list[Any]:
        """Return the prompt with `parts` in place of the division's. They never become control tokens."""


class ChatSource(Source):
    def __init__(self, messages: Sequence[Mapping[str, Any]], rendered: ChatPrompt) -> None:
        self._messages, self._rendered = messages, rendered

    @cached_property
    def division(self) -> Division:
        return divide(list(self._passages.values()))

    def rebuilt(self, parts: Sequence[str]) -> list[Mapping[str, Any]]:
        messages, places = list(self._messages), list(self._passages)
        for passage, text in self.division.replaced(parts).items():
            at, key = places[passage]
            messages[at] = {**messages[at], key: text}
        return messages

    @cached_property
    def _passages(self) -> dict[tuple[int, str], Passage]:
        """The passages by message index and key. Reasoning that the template drops is not among them."""
        passages = {}
        for at, given in enumerate(self._messages[: -1 if self._rendered.continues else None]):
            message = checked_message(given)
            text, kind, start = message["content"], _KINDS.get(message["role"], Kind.RESULT), 0
            if kind is Kind.ASSISTANT:
                if self._is_printed(reasoning := message.get(_REASONING, "")):
                    passages[at, _REASONING] = Passage(reasoning, kind)
                end = reasoning_end(text)
                start = 0 if self._is_printed(text[end // 4 : end // 2]) else end
            parts = [] if isinstance(content := given.get("content"), str) else content or []
            seams = tuple(accumulate(len(part["text"] + PART_SEPARATOR) for part in parts[:-1]))
            passages[at, "content"] = Passage(text, kind, start, seams)
        return passages

    def _is_printed(self, text: str) -> bool:
        """Search the rendered prompt for the longest run in the text's start that escaping leaves alone."""
        sample = max(re.findall(r"[\w ,.]+", text[:SAMPLE_CHARACTERS]), key=len, default="").strip()
        return bool(sample) and sample in self._rendered.text


class TextSource(Source):
    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self._tokenizer, self._text = tokenizer, text

    @cached_property
    def division(self) -> Division:
        return divide(raw_passages(self._pieces[::2], self._pieces[1::2]))

    def rebuilt(self, parts: Sequence[str]) -> str:
        pieces = list(self._pieces)
        for at, text in self.division.replaced(parts).items():
            pieces[2 * at] = self._tokenizer.escape(text)
        return "".join(pieces)

    @cached_property
    def _pieces(self) -> list[str]:
        """The runs of text, alternating with the control tokens between them."""
        longest_first = sorted(self._tokenizer.control_spellings, key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})", self._text)


class TokenSource(Source):
    """A prompt of token ids. Only the shortened parts are tokenized again, and the rest keeps its ids."""

    def __init__(self, tokenizer: Tokenizer, tokens: list[int]) -> None:
        self._tokenizer, self._tokens = tokenizer, tokens

    @property
    def division(self) -> Division:
        return self._divided[0]

    def rebuilt(self, parts: Sequence[str]) -> list[int]:
        tokens, done = [], 0
        for (start, end), part in zip(self._divided[1], parts, strict=True):
            tokens += self._tokens[done:start]
            tokens += self._tokenizer.encode(self._tokenizer.escape(part), special=False)
            done = end
        return tokens + self._tokens[done:]

    @cached_property
    def _divided(self) -> tuple[Division, list[tuple[int, int]]]:
        """The division with its stretches moved to token boundaries, and the token range of each."""
        tokens, controls = self._tokens, self._tokenizer.control_ids
        spelled = {token: self._tokenizer.token_bytes(token) for token in set(tokens)}
        marks = [at for at, token in enumerate(tokens) if token in controls]
        bounds = [(before + 1, after) for before, after in pairwise([-1, *marks, len(tokens)])]
        runs = [_Run([spelled[token] for token in tokens[start:end]]) for start, end in bounds]
        markers = [spelled[tokens[at]].decode() for at in marks]
        found = divide(raw_passages([run.text for run in runs], markers))
        stretches, places = [], []
        for at, start, end in found.stretches:
            (first, start), (last, end) = runs[at].edge(start), runs[at].edge(end)
            stretches.append(Stretch(at, start, end))
            places.append((bounds[at][0] + first, bounds[at][0] + last))
        texts = [_legible(text) for text in found.texts]
        return Division(texts, stretches, _legible(found.question), found.ends), places


class _Run:
    """A run of tokens as text, in which a byte that belongs to no character is a lone surrogate."""

    def __init__(self, spellings: list[bytes]) -> None:
        self._spellings, self._data = spellings, b"".join(spellings)
        self.text = self._data.decode(errors="surrogateescape")

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self._spellings)])

    def edge(self, character: int) -> tuple[int, int]:
        """Return the last token and character that start at the same byte, up to `character`."""
        offset = len(self.text[:character].encode(errors="surrogateescape"))
        for token in range(int(np.searchsorted(self._offsets, offset, "right")) - 1, 0, -1):
            before = self._data[: self._offsets[token]].decode(errors="surrogateescape")
            if self.text.startswith(before):
                return token, len(before)
        return 0, 0


def _legible(text: str) -> str:
    return re.sub("[\udc80-\udcff]", "\ufffd", text)
