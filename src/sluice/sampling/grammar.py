"""Compiles schemas and grammars with llguidance, for one model's vocabulary."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from sluice.errors import InputError
from sluice.sampling.deep_stack import on_deep_stack
from sluice.sampling.gbnf import TokenNames
from sluice.sampling.schemas import JSON_DEFAULTS, Form, excerpt, with_token_ids

MAX_PARSER_ITEMS = 1_000_000  # for one mask; ambiguous text takes the parser through the whole vocabulary
CACHED_SPELLINGS, MAX_CACHED_BYTES = 1024, 128

# llguidance allows a slice of the vocabulary at once if the grammar takes all that its pattern matches, and
# tries the other tokens byte by byte. Its own shortest slice of text has 10 characters, so near the end of a
# string with a `maxLength` it would try them all.
TEXT_SLICE_LENGTHS = (6, 8, 12, 30)
STRING_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{STRING_CHARACTER}{{1,{length}}}" for length in TEXT_SLICE_LENGTHS),
    f"{STRING_CHARACTER}+",
]


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar. Its matchers share a lexer and its lock, so they compute their masks in turn.

    Only the choices of one prompt may therefore share a grammar.
    """

    new_matcher: Callable[[], Any]  # Each matcher stands at the start of the grammar.
    compile_again: Callable[[], Any]  # This gives a matcher that shares nothing.
    blanks: list[int]  # These tokens may separate the reasoning from the answer.
    forces_little: bool  # Optional spaces end any forced text after one JSON value or key.


class GrammarCompiler:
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
        spelling = _Spelling(tokens, {*controls, *stops}, min(stops), encode)
        native = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(spelling), eos_token=sorted(stops), slices=SLICES
        )
        named = {token: index for index, token in enumerate(tokens) if token.startswith(b"<")}
        names = TokenNames(len(tokens), stops, named)
        self._compile = partial(_compile, native, names)
        self._blanks = [index for index, token in enumerate(tokens) if token in (b"\n", b"\n\n")]

    def compile(self, forms: list[Form]) -> Grammar:
        spaced = all(form.get("json_schema", {}).get("x-guidance") == JSON_DEFAULTS for form in forms)
        return Grammar(self._compile(forms).deep_copy, partial(self._compile, forms), self._blanks, spaced)


def _compile(tokenizer: Any, names: TokenNames, forms: list[Form]) -> Any:
    import llguidance

    source = json.dumps({"grammars": [with_token_ids(form, names) for form in forms]})
    limits = llguidance.LLParserLimits(step_max_items=MAX_PARSER_ITEMS, verbose_errors=False)
    matcher = on_deep_stack(partial(llguidance.LLMatcher, tokenizer, log_level=0, limits=limits), source)
    matcher.compute_bitmask()  # Some errors show only when the first mask is computed.
    if matcher.is_error():
        problem = excerpt(matcher.get_error())
        raise InputError(f"the schema or grammar cannot be used ({problem}); correct or simplify it")
    return matcher


class _Spelling:
    """The vocabulary, in the form that `llguidance.TokenizerWrapper` takes."""

    bos_token_id = None

    def __init__(
        self, tokens: list[bytes], special: set[int], stop: int, encode: Callable[[str], list[int]]
    ) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = tokens, sorted(special), stop
        self._encode = encode
        self._ids = {token: index for index, token in enumerate(tokens) if token and index not in special}
        self._longest = max(map(len, self._ids))
        self._spell_cached = lru_cache(CACHED_SPELLINGS)(self._spell)

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that the grammar forces, such as a key. A step waits for this, so it is cached."""
        return self._spell_cached(data) if len(data) <= MAX_CACHED_BYTES else self._spell(data)

    def _spell(self, data: bytes) -> list[int]:
        """Returns tokens for exactly these bytes, by longest match if the tokenizer would alter the text."""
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
