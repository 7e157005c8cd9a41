"""Measures the KL divergence of models from a base model, with only one model loaded at a time.

The base runs first and its logits are stored on disk, in 16 bits each. If they would not fit, the text is
scored in rounds.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice, tee
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from sluice.commands.evaluate.long_text import Encode
from sluice.commands.evaluate.perplexity import Mean, Perplexity, WindowedText, with_window
from sluice.commands.preflight import rehearse
from sluice.engine.engine import Engine
from sluice.errors import CapacityError, ModelError
from sluice.text import Tokenizer, load_text
from sluice.util.cache_folder import cache_folder

# These settings only say where a model runs. The base gets no others, so it runs with nothing lossy.
EXACT_SETTINGS = ("context", "device", "threads", "vram", "ram", "prefetch", "cache_tokens", "cache_ram")
SAME_TOKENS = "KL divergence needs one tokenizer, so give as --base the model that this one was made from"

MAX_SPOOL_BYTES = 32 << 30  # The spool also takes at most half of the disk's free space.
LOGIT_BYTES = 2
STEPS = 1024  # codes per nat, so a code reaches 32 nats below its row's largest logit
LOWEST, HIGHEST = -(1 << 15), 0
FREE_SPACE = "free some space, or set SLUICE_CACHE to a folder on another disk"


@dataclass(frozen=True)
class Variant:
    """A model, and `Engine`'s settings for it."""

    model: str
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Divergence:
    """Means over the scored tokens: KL(base || model) in nats, and how often the top tokens agree."""

    kl_divergence: float
    kl_standard_error: float
    top_token_agreement: float
    model: Perplexity
    base: Perplexity


class _Tally:
    def __init__(self) -> None:
        self.losses, self.divergences, self.agreements = Mean(), Mean(), Mean()

    def add(self, logits: Tensor, targets: Tensor, base: Tensor) -> None:
        self.losses.add(cross_entropy(logits, targets, reduction="none"))
        ours, theirs = logits[:, : base.shape[1]].log_softmax(1), base.log_softmax(1)
        self.divergences.add((theirs - ours).mul_(theirs.exp()).sum(1).clamp_(min=0))
        self.agreements.add(ours.argmax(1) == base.argmax(1))


def divergences(
    base: str,
    variants: Sequence[Variant],
    text: str,
    *,
    second_half: bool = False,
    load: Callable[..., Engine] = Engine,
) -> Iterator[Divergence]:
    """Yields each variant's result as soon as it is known. The base runs where the first variant does."""
    exact = {name: value for name, value in variants[0].settings.items() if name in EXACT_SETTINGS}
    reference = Variant(base, exact)
    encode, context, vocabulary = _check(reference, variants)
    windowed = WindowedText(encode, text, context, second_half)

    def predictions(
        variant: Variant, windows: Iterable[Tensor], tokens: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        with load(variant.model, **{**variant.settings, "context": context, "draft": "none"}) as engine:
            yield from windowed.predictions(engine, windows, tokens)

    base_losses, tallies = Mean(), [_Tally() for _ in variants]
    window_rows = windowed.longest - windowed.first
    with closing(LogitSpool(vocabulary, window_rows)) as spool:
        stride, done = spool.rows // window_rows, 0
        upcoming: Tensor | None = next(windowed.windows)
        while upcoming is not None:
            fresh, seen = tee(chain([upcoming], islice(windowed.windows, stride - 1)))
            expected = min(stride * context, windowed.expected_tokens - done)
            spool.rewind()
            for logits, targets in predictions(reference, fresh, expected):
                base_losses.add(cross_entropy(logits, targets, reduction="none"))
                spool.write(logits[:, :vocabulary])
            windows, upcoming = list(seen), next(windowed.windows, None)
            done += (tokens := sum(map(len, windows)))
            for variant, tally in zip(variants, tallies, strict=True):
                spool.rewind()
                for logits, targets in predictions(variant, windows, tokens):
                    tally.add(logits, targets, spool.read(len(logits)))
                if upcoming is None:
                    yield Divergence(
                        tally.divergences.value,
                        tally.divergences.standard_error,
                        tally.agreements.value,
                        windowed.perplexity(tally.losses),
                        windowed.perplexity(base_losses),
                    )


def _check(base: Variant, variants: Sequence[Variant]) -> tuple[Encode, int, int]:
    """Returns an encoder that checks that all tokenizers agree, and the smallest context and vocabulary."""
    tokenizer, context, vocabulary = _dry_run(base)
    others: dict[str, Tokenizer] = {}
    for variant in variants:
        own, own_context, own_vocabulary = _dry_run(variant)
        if variant.model != base.model:
            others[variant.model] = own
        context, vocabulary = min(context, own_context), min(vocabulary, own_vocabulary)
        for token in set(range(vocabulary)) - own.control_ids - tokenizer.control_ids:
            ours, theirs = own.token_bytes(token), tokenizer.token_bytes(token)
            if ours and theirs and ours != theirs:  # Padding is empty in some files and named in others.
                raise ModelError(
                    f"token {token} is {ours.decode(errors='replace')!r} in {variant.model} and "
                    f"{theirs.decode(errors='replace')!r} in {base.model}; {SAME_TOKENS}"
                )

    def encode(text: str) -> list[int]:
        tokens = tokenizer.encode(text)
        for model, other in others.items():
            if other.encode(text) != tokens:
                raise ModelError(f"{model} and {base.model} make different tokens of the text; {SAME_TOKENS}")
        return tokens

    return encode, context, vocabulary


def _dry_run(variant: Variant) -> tuple[Tokenizer, int, int]:
    checkpoint, plan = rehearse(variant.model, with_window(variant.model, variant.settings))
    return load_text(checkpoint)[0], plan.context, checkpoint.config.vocabulary


class LogitSpool:
    """A temporary file of logit rows, read in the order written. It has no name, so it is never left over."""

    def __init__(self, vocabulary: int, least_rows: int) -> None:
        self._folder, self._vocabulary = cache_folder("logits"), vocabulary
        row_bytes = vocabulary * LOGIT_BYTES
        with self._explaining():
            self._folder.mkdir(parents=True, exist_ok=True)
            spare = shutil.disk_usage(self._folder).free // 2
            if spare < least_rows * row_bytes:
                raise CapacityError(
                    f"one window of the base's logits takes {least_rows * row_bytes >> 20:,} MiB, over half "
                    f"of what is free in {self._folder}; lower -c, {FREE_SPACE}"
                )
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self.rows = max(least_rows, min(spare, MAX_SPOOL_BYTES) // row_bytes)  # the capacity in rows

    def write(self, logits: Tensor) -> None:
        """Appends rows. Only a row's top token gets the highest code, so rounding cannot create a tie."""
        largest, top = logits.max(1, keepdim=True)
        codes = (logits - largest).mul_(STEPS).round_().clamp_(LOWEST, HIGHEST - 1).scatter_(1, top, HIGHEST)
        with self._explaining():
            self._file.write(codes.short().numpy().data)

    def read(self, rows: int) -> Tensor:
        codes = torch.empty(rows, self._vocabulary, dtype=torch.int16)
        with self._explaining():
            self._file.readinto(codes.numpy().data)
        return codes / STEPS

    def rewind(self) -> None:
        with self._explaining():
            self._file.seek(0)

    def close(self) -> None:
        with self._explaining():
            self._file.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CapacityError(
                f"cannot keep the base's logits in {self._folder}: {error.strerror}; {FREE_SPACE}"
            ) from error
