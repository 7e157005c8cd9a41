"""Decides whether a request's prompt is compressed, and how far. Only this path calls `sluice.compress`."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sluice.compress.prompt_sources import ChatSource, Source, TextSource, TokenSource
from sluice.engine.loaded import LoadedModel
from sluice.engine.prompts import Encoded, PreparedPrompt, RenderedPrompt
from sluice.errors import ContextError, InputError
from sluice.settings import DEFAULT_COMPRESS_ABOVE, DEFAULT_KEEP, check_keep
from sluice.text.tokenizer.counting import guess_tokens
from sluice.util.arguments import optional_flag

COMPRESSION_OPTIONS = ("compress", "keep")
WHOLE_PROMPT_OPTIONS = ("prompt_logprobs", "suffix")  # A prompt with one of these is never compressed.
DOUBT = 1.25  # the largest factor by which an estimate of a length is assumed to be wrong
SAFE_GUESS = 2  # A prompt guessed to be this many times too long is scored while its tokens are counted.
ADVISED_FILL = 0.9  # The `keep` that an error advises fills this share of the room, so that it surely fits.


def compression_policy(
    loaded: LoadedModel, options: Mapping[str, Any], *, has_images: bool = False
) -> tuple[float, int]:
    """Return the share of a prompt to keep, 1 for no compression, and the most tokens that stay whole."""
    asked = optional_flag(options, "compress")
    keep = None if options.get("keep") is None else check_keep(options["keep"])
    if asked is False or keep == 1:
        return 1, 0
    whole = [name for name in WHOLE_PROMPT_OPTIONS if options.get(name) is not None]
    if whole := whole + ["images"] * has_images:
        if asked or keep:
            raise InputError(f"a prompt with {whole[0]} cannot be compressed; leave out compress and keep")
        return 1, 0
    if loaded.compressor is None:
        if asked or keep:
            raise InputError(
                f"{'compress' if asked else 'keep'} asks for compression, but no model is loaded to score "
                "prompts; load one with --compress MODEL, or leave the option out"
            )
        return 1, 0
    settings = loaded.settings
    above = DEFAULT_COMPRESS_ABOVE if settings.compress_above is None else settings.compress_above
    return keep or settings.keep or DEFAULT_KEEP, 0 if asked else min(above, loaded.plan.context - 1)


class CompressiblePrompt(PreparedPrompt):
    """A prompt that is compressed if it is long enough. That happens once, when its first answer starts."""

    def __init__(self, rendered: RenderedPrompt, prepared_at: float, keep: float, above: int) -> None:
        super().__init__(rendered, prepared_at)
        self._keep, self._above, self._room = keep, above, self.loaded.plan.context - 1
        self._source = source = _source_of(rendered)
        self._fixed_tokens: int | None = None
        self._result: Encoded | None = None
        guess = guess_tokens(self.loaded.tokenizer, rendered.text)
        if guess and guess > SAFE_GUESS * above and not self._plainly_overflows(guess * DOUBT):
            self.compresses = bool(source.division.stretches)
        else:
            length = len(self._whole.tokens)
            self.compresses = length > above and bool(source.division.stretches)
            if self.compresses and self._plainly_overflows(length):
                kept = self._fixed + round(self._ratio * (length - self._fixed))
                raise self._overflow(f"would have about {kept}", kept)

    def encoded(self) -> Encoded:
        if self._result is None:
            self._result = self._compress()
        return self._result

    def _compress(self) -> Encoded:
        loaded = self.loaded
        if self.compresses and (compressor := loaded.compressor):
            division = self._source.division
            with ThreadPoolExecutor(1, "sluice-count") as counter, loaded.background.until(self.cancelled):
                counting = counter.submit(lambda: len(self._whole.tokens))
                short = self._with_parts(compressor.shorten(division.parts, division.question, self._ratio))
            length, kept = counting.result(), len(short.tokens)
            if length > max(self._above, kept):
                if kept > self._room:
                    raise self._overflow(f"has {kept}", kept)
                return short._replace(original_tokens=length)
        if (length := len(self._whole.tokens)) > self._room:
            raise self._overflow(f"still has {length}", length)
        return super().encoded()

    def _with_parts(self, parts: Sequence[str]) -> Encoded:
        return RenderedPrompt(self.loaded, self._source.rebuilt(parts), self._rendered.chat_options).encode()

    @property
    def _fixed(self) -> int:
        """The number of tokens that remain however little is kept."""
        if self._fixed_tokens is None:
            self._fixed_tokens = len(self._with_parts(["."] * len(self._source.division.stretches)).tokens)
        return self._fixed_tokens

    @property
    def _ends_share(self) -> float:
        division = self._source.division
        return division.ends / max(1, sum(end - start for _, start, end in division.stretches))

    @property
    def _ratio(self) -> float:
        """The share of the long parts to keep. A long question's ends use up to half of `keep`."""
        return max(self._keep / 2, self._keep - (1 - self._keep) * self._ends_share)

    def _plainly_overflows(self, length: float) -> bool:
        if length <= self._room:
            return False
        return self._fixed + self._ratio * (length - self._fixed) / DOUBT > self._room

    def _overflow(self, result: str, kept: int) -> ContextError:
        remedy = "shorten its system prompt, tools, short messages or question, which stay whole,"
        if self._fixed < self._room:
            ratio = self._ratio * ADVISED_FILL * (self._room - self._fixed) / (kept - self._fixed)
            keep = min(2 * ratio, (ratio + self._ends_share) / (1 + self._ends_share))
            unit = 10 ** (math.floor(math.log10(keep)) - 1)
            remedy = f"set keep to {keep // unit * unit:.2g}"
        return ContextError(
            f"the prompt has {len(self._whole.tokens)} tokens and {result} when compressed to keep "
            f"{self._keep:g}, too many for a context of {self._room + 1}; {remedy} or raise --context"
        )


def _source_of(rendered: RenderedPrompt) -> Source:
    tokenizer, content = rendered.loaded.tokenizer, rendered.content
    if isinstance(content, str):
        return TextSource(tokenizer, content)
    return ChatSource(content, rendered.chat) if rendered.chat else TokenSource(tokenizer, content)
