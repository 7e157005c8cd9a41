"""The caller's side of a request: its text as it arrives, and its figures."""

import threading

from sluice.engine.request import Request
from sluice.text import Tokenizer


class Generation:
    """An answer being generated. Iterate over it for pieces of text; dropping it cancels it."""

    def __init__(self, request: Request, tokenizer: Tokenizer, owner: object) -> None:
        self._request = request
        self._owner = owner  # keeps the engine alive
        self._stream = tokenizer.stream(request.prompt)
        self._pieces: list[str] = []  # one for each token decoded so far, then one for the end
        self._yielded = 0
        self._decoding = threading.Lock()

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        while True:
            ended = self._decode()
            while self._yielded < len(self._pieces):
                self._yielded += 1
                if piece := self._pieces[self._yielded - 1]:
                    return piece
            if ended:
                self.wait()
                raise StopIteration
            # The queue only wakes this thread, so an interruption loses no token.
            self._request.wakeups.get()

    def __del__(self) -> None:
        self._request.cancelled = True

    def cancel(self) -> None:
        """Stop after the step under way. What was generated so far is kept."""
        self._request.cancelled = True

    def wait(self) -> None:
        """Block until the answer is complete, and raise the error that ended it, if one did."""
        self._request.ended.wait()
        if self._request.error is not None:
            raise self._request.error

    @property
    def text(self) -> str:
        self._decode()
        return "".join(self._pieces)

    @property
    def token_ids(self) -> list[int]:
        """The generated tokens, without the one that stopped the answer."""
        return list(self._request.generated)

    @property
    def prompt_tokens(self) -> int:
        return len(self._request.prompt)

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens that were not recomputed."""
        return self._request.cached_tokens

    @property
    def finish_reason(self) -> str | None:
        """One of stop, length and cancelled, or None while the answer is being generated."""
        return self._request.finish_reason

    @property
    def submitted_at(self) -> float:
        """A `time.perf_counter` value, as `token_times` are."""
        return self._request.submitted_at

    @property
    def token_times(self) -> list[float]:
        return list(self._request.token_times)

    @property
    def ttft_s(self) -> float | None:
        first = self._request.first_sampled_at
        return None if first is None else first - self.submitted_at

    @property
    def decode_tok_s(self) -> float | None:
        times = self._request.token_times
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None

    def _decode(self) -> bool:
        """Turn the new tokens into pieces. True if no more will come."""
        with self._decoding:
            ended, generated = self._request.finish_reason is not None, self._request.generated
            while len(self._pieces) < len(generated):
                self._pieces.append(self._stream.push(generated[len(self._pieces)]))
            if ended and len(self._pieces) == len(generated):
                self._pieces.append(self._stream.flush())
            return ended
