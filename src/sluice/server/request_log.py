"""Logs one line for each request. No line holds text that a client or a model wrote."""

import asyncio
import logging
import re
import time
from dataclasses import dataclass, field

from starlette.requests import HTTPConnection

from sluice.server.errors import ApiError, log
from sluice.server.runs import Run

PROGRESS_SECONDS = 5.0
ENTRY_KEY = "sluice.entry"  # in a request's ASGI scope

# Errors quote what they refuse. A quotation may be cut short or hold any character, so it is taken to reach
# from the first opening mark to the last "; ", which begins the remedy.
_QUOTATION = re.compile(r"""(?<![\w\]])["'`(\[{].*""", re.DOTALL)


@dataclass
class Entry:
    """What is known of a request so far."""

    began: float = field(default_factory=time.perf_counter)
    asked_model: object = None  # the body's `model`, which is the client's text
    model: str | None = None
    load_seconds: float = 0.0
    status: int = 499
    error: ApiError | None = None
    figures: list[str] = field(default_factory=list)

    @staticmethod
    def of(request: HTTPConnection) -> "Entry":
        return request.scope[ENTRY_KEY]

    def note_run(self, run: Run) -> None:
        if not (generations := run.generations):
            return
        usage, first = run.usage, generations[0]
        generated = sum(
            end.tokens if (end := run.ends.get(choice)) else len(generation.token_ids)
            for choice, generation in enumerate(generations)
        )
        self.figures = [f"prompt={usage.prompt}", f"cached={usage.cached}", f"generated={generated}"]
        if first.ttft_s is not None:
            self.figures.append(f"first_token={first.submitted_at + first.ttft_s - self.began:.3f}s")
        if speed := first.decode_tok_s:
            self.figures.append(f"speed={speed:.1f}tok/s")
        self.figures.append(f"finish={run.ends[0].finish_reason if 0 in run.ends else 'cancelled'}")

    def write(self, method: str, route: str) -> None:
        """A request that succeeds without a model, such as a health check, is logged only at debug level."""
        level = logging.INFO if self.model or self.error else logging.DEBUG
        if log.isEnabledFor(level):
            words = [method, route, str(self.status), *([f"model={self.model}"] if self.model else [])]
            words += [*self.figures, f"total={time.perf_counter() - self.began:.3f}s"]
            log.log(level, "%s%s", " ".join(words), f": {reason(self.error)}" if self.error else "")


def reason(error: ApiError) -> str:
    """Return the error's message without what it quotes."""
    if not error.quotes:
        return error.message
    fault, separator, remedy = error.message.rpartition("; ")
    parts = (fault, remedy) if separator else (remedy,)
    text = "; ".join(_QUOTATION.sub("...", part) for part in parts)
    return "".join(filter(str.isprintable, text))


async def report_prefill(run: Run) -> None:
    """Log how far the run's first prompt has been read, for as long as that takes."""
    while True:
        await asyncio.sleep(PROGRESS_SECONDS)
        if run.generations:
            first = run.generations[0]
            if first.ttft_s is not None:
                return
            total = first.kept_tokens or first.prompt_tokens
            log.info("%s has read %d of a prompt's %d tokens.", run.model, first.read_tokens, total)
