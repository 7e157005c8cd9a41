"""Makes the prompt from which a model fills in the middle of a file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sluice.text.infill_markers import Markers
from sluice.text.template.chat_prompt import SnapshotPositions
from sluice.text.tokenizer.bpe import SPACE
from sluice.text.tokenizer.counting import USUAL_CHARACTERS
from sluice.text.tokenizer.tokenizer import Tokenizer
from sluice.util.rounding import round_up

# Editors name neither the project nor the file. These are llama-server's words for them, and between files.
PROJECT, THIS_FILE, BETWEEN_FILES = "myproject\n", "filename\n", "\n\n--- snippet ---\n\n"
LONER = "\U0010fffd"  # No token joins this character to the next.

# How an editor's prompt is cut to fit. Other files leave the edited one and its answer a fixed share of the
# context, and the prefix is cut in strides, so the next keystroke's prompt starts as this one does.
OWN_SHARE, MAX_OWN_TOKENS = 2, 4096
ANSWER_SHARE, SUFFIX_SHARE = 4, 4
STRIDE = 64


class Snippet(NamedTuple):
    filename: str
    text: str


@dataclass(frozen=True)
class Gap:
    prefix: str
    suffix: str
    typed: str = ""  # the line so far, which follows the prefix and is never cut
    snippets: Sequence[Snippet] = ()  # from other files, the oldest first


@dataclass(frozen=True)
class InfillPrompt:
    tokens: list[int]
    stop_ids: frozenset[int]
    opens_gap: bool  # whether it ends with the middle's token, after which a leading space is the text's own
    snapshot_positions: SnapshotPositions
    truncated: bool


class Infill:
    def __init__(self, markers: Markers, tokenizer: Tokenizer) -> None:
        self._markers, self._tokenizer = markers, tokenizer

    def prompt(self, gap: Gap) -> InfillPrompt:
        """Return the prompt of the whole prefix and suffix, and of nothing else."""
        return self._joined([], self._encode(gap.prefix, opens=True), self._encode(gap.suffix))

    def fitted(self, gap: Gap, context: int, answer_tokens: int) -> InfillPrompt:
        """Return an editor's prompt. What is oldest, or furthest from the gap, is left out if need be."""
        others, kept = self._others(gap.snippets, context - min(context // OWN_SHARE, MAX_OWN_TOKENS))
        most, typed = context * USUAL_CHARACTERS, self._encode(gap.typed, opens=not gap.prefix)
        prefix, suffix = self._encode(gap.prefix[-most:], opens=True), self._encode(gap.suffix[:most])
        room = context - max(1, min(answer_tokens, context // ANSWER_SHARE))
        room -= len(self._joined(others, [], []).tokens)
        truncated = kept < len(gap.snippets) or max(len(gap.prefix), len(gap.suffix)) > most
        if len(prefix) + len(suffix) + len(typed) > room:
            room, truncated = max(0, room - round_up(len(typed) + 1, STRIDE)), True
            suffix = suffix[: max(room // SUFFIX_SHARE, room - len(prefix))]
            prefix = prefix[round_up(max(0, len(prefix) + len(suffix) - room), STRIDE) :]
        return self._joined(others, prefix + typed, suffix, truncated)

    def _others(self, snippets: Sequence[Snippet], room: int) -> tuple[list[list[int]], int]:
        """Return the parts that go before the edited file, and the number of snippets among them."""
        repository, separator = self._markers.repository, self._markers.file_separator

        def heading(marker: int | None, text: str) -> list[int]:
            return [] if marker is None else [marker, *self._encode(text)]

        parts: list[list[int]] = []
        for filename, text in reversed(snippets):
            if len(filename) + len(text) > room * USUAL_CHARACTERS:
                break
            part = (heading(separator, f"{filename}\n") or self._encode(BETWEEN_FILES)) + self._encode(text)
            if (room := room - len(part)) < 0:
                break
            parts.append(part)
        return [heading(repository, PROJECT), *reversed(parts), heading(separator, THIS_FILE)], len(parts)

    def _joined(
        self, others: list[list[int]], prefix: list[int], suffix: list[int], truncated: bool = False
    ) -> InfillPrompt:
        """A later prompt is likely to differ after the snippets, or in the prefix's last line."""
        markers, spell = self._markers, self._tokenizer.token_bytes
        tokens = self._tokenizer.encode("") + [token for part in others for token in part]
        turns = [len(tokens) - len(others[-1])] if others else []
        if markers.middle is None:
            tokens += [markers.suffix, *suffix]
        last_break = next((at for at in reversed(range(len(prefix))) if b"\n" in spell(prefix[at])), 0)
        turns.append(len(tokens) + 1 + last_break)
        tokens += [markers.prefix, *prefix]
        if markers.middle is not None:
            tokens += [markers.suffix, *suffix, markers.middle]
        positions = SnapshotPositions(turns=tuple(filter(None, turns)))
        return InfillPrompt(tokens, markers.ids, markers.middle is not None, positions, truncated)

    def _encode(self, text: str, *, opens: bool = False) -> list[int]:
        """Tokenize plain text. SentencePiece puts a space before it only if it `opens` the file."""
        tokenizer, tokens = self._tokenizer, list[int]()
        for piece in filter(None, self._seams.split(text)):
            lead = LONER if self._adds_space and (tokens or not opens) else ""
            skipped = len(tokenizer.encode(lead, special=False))
            tokens += tokenizer.encode(lead + tokenizer.escape(piece), special=False)[skipped:]
        return tokens

    @cached_property
    def _adds_space(self) -> bool:
        return self._tokenizer.token_bytes(self._tokenizer.encode("a", special=False)[0]).startswith(b" ")

    @cached_property
    def _seams(self) -> re.Pattern[str]:
        """Match inside the spellings of those markers that `escape` leaves, as they are no control tokens."""
        plain = self._markers.ids - self._tokenizer.control_ids
        spellings = [self._tokenizer.token_bytes(each).decode(errors="replace") for each in plain]
        cuts = [(each[0], each[1:]) for spelling in spellings if (each := spelling.lstrip(f" {SPACE}"))]
        return re.compile("|".join(f"(?<={re.escape(a)})(?={re.escape(b)})" for a, b in cuts) or "(?!)")
