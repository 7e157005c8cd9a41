"""Encodes text with the `tokenizers` library, and decodes tokens from their bytes."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import tokenizers

from sluice.errors import InputError
from sluice.text.tokenizer.bpe import BYTE_OF, SPACE
from sluice.text.tokenizer.escaping import Escaper
from sluice.text.tokenizer.turn_cache import TurnCache
from sluice.text.tokenizer.vocabulary import Vocabulary, control_tokens, message_ends, needs_bos, turn_ends

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
LONG_TEXT = 1000  # A text of this many characters goes through the turn cache.
MAX_PENDING_BYTES = 3  # the most bytes in an unfinished UTF-8 character
PIECE = 4096  # One thread tokenizes this many characters of plain text, or up to twice as many.
WORD_GAP = re.compile(r"(?<=\S) (?=\S)")  # Tokens seldom reach across such a gap.


class Located(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray  # the index of each token's first character, which never decreases


class TextStream:
    """Turns tokens into text as they come. A character that spans tokens waits until it is whole."""

    def __init__(self, bytes_of: Callable[[int], bytes], pending: bytes, drop_space: bool) -> None:
        self._bytes_of = bytes_of
        self._drop_space = drop_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoder.decode(pending)

    def push(self, token: int) -> str:
        data = self._bytes_of(token)
        if data and self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def flush(self) -> str:
        """Return U+FFFD if the tokens ended inside a character, and otherwise nothing."""
        return self._decoder.decode(b"", final=True)


class Tokenizer:
    """`size` is the number of embedding rows, which need not be the number of tokens.

    Those of `stop_texts` that spell a control token make it a stop token.
    """

    def __init__(
        self, vocabulary: Vocabulary, size: int, stated_stops: frozenset[int], stop_texts: Sequence[str] = ()
    ) -> None:
        self.backend = backend = vocabulary.backend
        self._bos_ids = list(vocabulary.bos_ids)
        self._may_spell_bos = needs_bos(backend)  # A text written for the model's own tokenizer does.
        self._size = size
        bare, spaced = (backend.encode(text, add_special_tokens=False) for text in ("a", " a"))
        self._lacks_second_space = vocabulary.always_prefixed and bare.ids == spaced.ids
        self._byte_level = backend.decoder.decode(["Ġ"]) == " "
        self._space_prefix = "".join(bare.tokens).startswith(SPACE)

        added = backend.get_added_tokens_decoder()
        self._literals = {index: token.content for index, token in added.items()}
        self._controls = control_tokens(added)
        self.control_ids = frozenset(self._controls)
        self.control_spellings = {token.content: index for index, token in self._controls.items()}
        self._escaper = Escaper(backend, self._controls.values())

        ids = self.control_spellings
        stops = {ids[spelling] for spelling in turn_ends(ids.keys())} | stated_stops
        if (eos := backend.token_to_id(vocabulary.roles.get("eos_token", ""))) is not None:
            stops.add(eos)
        ends = frozenset(index for index in stops if 0 <= index < size)
        self.stop_ids = ends - {ids[spelling] for spelling in message_ends(ids.keys())}
        self.stop_ids |= {ids[text] for text in stop_texts if ids.get(text, size) < size}
        self._turns = TurnCache(backend, ends & self.control_ids)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """Tokenize text, which may spell control tokens. `special` adds the BOS if the model wants one."""
        check_characters(text)
        if self._lacks_second_space and text.startswith((" ", SPACE)):
            text = " " + text  # The library adds its space only where there is none.
        if len(text) < LONG_TEXT:
            ids = self.backend.encode(text, add_special_tokens=False).ids
        else:
            ids = self._turns.encode(text)
        if special and not (self._may_spell_bos and ids[:1] == self._bos_ids):
            ids = self._bos_ids + ids
        self._check_embedded(max(ids, default=0))
        return ids

    def embedded_id(self, spelling: str) -> int | None:
        """Return the id of the token that is spelled so, if the model has an embedding for one."""
        token: int | None = self.backend.token_to_id(spelling)
        return token if token is not None and token < self._size else None

    def count(self, texts: Sequence[str]) -> int:
        """Count the tokens of all the texts together. They are tokenized in parallel, and nothing is kept."""
        for text in texts:
            check_characters(text)
        return sum(map(len, self.backend.encode_batch_fast(texts, add_special_tokens=False)))

    @cached_property
    def longest_token(self) -> int:
        """Return an upper bound on the number of characters in one token."""
        return max(map(len, self.backend.get_vocab()))

    def locate(self, texts: Sequence[str]) -> list[Located]:
        """Return the tokens of plain texts and where each starts. A control token's spelling stays text.

        Long texts are tokenized in parallel pieces, so a token at a seam may differ from the one that
        `encode` gives.
        """
        for text in texts:
            check_characters(text)
        seams = [[0, *_seams(text), len(text)] for text in texts]
        pieces = [
            self.escape(text[a:b]) for text, own in zip(texts, seams, strict=True) for a, b in pairwise(own)
        ]
        found = map(self._located, pieces, self.backend.encode_batch(pieces, add_special_tokens=False))
        located = []
        for own in seams:
            ids, starts = zip(*islice(found, len(own) - 1), strict=True)
            shifted = np.concatenate(list(map(np.add, starts, own)))
            located.append(Located(np.concatenate(ids), np.maximum.accumulate(shifted)))
        return located

    def _located(self, escaped: str, encoding: tokenizers.Encoding) -> Located:
        ids, marker = np.array(encoding.ids, np.int32), self._escaper.marker
        self._check_embedded(int(ids.max(initial=0)))
        starts = np.fromiter(map(itemgetter(0), encoding.offsets), np.int64, len(ids))
        if marker in escaped:
            ends = [found.end() for found in re.finditer(marker, escaped)]
            starts -= len(marker) * np.searchsorted(ends, starts, "right")
        return Located(ids, starts)

    def _check_embedded(self, token: int) -> None:
        if token >= self._size:
            spelling = self.backend.id_to_token(token)
            raise InputError(
                f"the model has no embedding for its token {spelling!r}; leave that out of the text"
            )

    def escape(self, text: str) -> str:
        """Return a form of `text` in which `encode` finds no control token, whatever is put around it."""
        return self._escaper.escape(text)

    def escape_markup(self, text: str) -> str:
        """Escape control tokens as `escape` does, and also tags such as `<tool_call>` and `</think>`."""
        return self._escaper.escape(text, markup=True)

    def decode(self, ids: Sequence[int]) -> str:
        """Undo `encode`. Control tokens are spelled out, except for a BOS that `encode` would add."""
        if list(ids[: len(self._bos_ids)]) == self._bos_ids:
            ids = ids[len(self._bos_ids) :]
        stream = TextStream(self.token_bytes, b"", self._space_prefix)
        return "".join(map(stream.push, ids)) + stream.flush()

    def stream(self, context: Sequence[int] | None = ()) -> TextStream:
        """Return a decoder for the tokens after `context`, in which control tokens give no text.

        If `context` is None, it gives exactly the tokens' bytes, and keeps a leading space.
        """
        if context is None:
            return TextStream(self._visible_bytes, b"", False)
        opens_text = len(context) == 0 or context[-1] in self._controls
        pending = b"".join(map(self._visible_bytes, context[-MAX_PENDING_BYTES:]))
        return TextStream(self._visible_bytes, pending, self._space_prefix and opens_text)

    def _visible_bytes(self, token: int) -> bytes:
        return b"" if token in self._controls else self.token_bytes(token)

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes of a token. A control token is spelled out."""
        if not 0 <= token < self._size:
            raise InputError(f"{token} is not a token of this model; ids run from 0 to {self._size - 1}")
        if token in self._controls or (self._byte_level and token in self._literals):
            return self._literals[token].encode()
        spelling = self.backend.id_to_token(token) or ""
        if self._byte_level:
            try:
                return bytes(map(BYTE_OF.__getitem__, spelling))
            except KeyError:
                return spelling.encode()
        byte = BYTE_TOKEN.fullmatch(spelling)
        return bytes.fromhex(byte[1]) if byte else spelling.replace(SPACE, " ").encode()


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text holds U+{ord(text[error.start]):04X}, a lone surrogate that is not a character; "
            "pass valid UTF-8"
        ) from None


def _seams(text: str) -> Iterator[int]:
    seam = 0
    while len(text) - seam > 2 * PIECE:
        gap = WORD_GAP.search(text, seam + PIECE, seam + 2 * PIECE)
        seam = gap.start() if gap else seam + PIECE
        yield seam
