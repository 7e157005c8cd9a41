"""The caller's side of a request: its text as it arrives, its token counts and its timings."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from sluice.engine.events import End, Event, Logprob
from sluice.engine.loop import Loop
from sluice.errors import SluiceError
from sluice.portability.process import await_event, await_wakeup
from sluice.runtime.logprobs import Score
from sluice.runtime.request import Request
from sluice.text import Tokenizer
from sluice.text.parsers.replies import Part, PlainParser, Reply, ReplyParser
from sluice.text.parsers.stops import AnswerText
from sluice.text.template.chat_prompt import ChatPrompt


def _logprob(tokenizer: Tokenizer, token: int, score: Score) -> Logprob:
    spell = tokenizer.token_bytes
    top = tuple(map(Logprob, score.top_ids, map(spell, score.top_ids), score.top_logprobs))
    return Logprob(token, spell(token), score.logprob, top)


class _PromptLogprobs(Sequence[Logprob]):
    """An entry is made when it is read, as a long prompt's would take many times the memory of its scores."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._length = 0 if request.prompt_top_logprobs is None else 1 + len(request.prompt_scores)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        at = range(self._length)[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        token = self._request.prompt[at]
        if at == 0:
            return Logprob(token, self._tokenizer.token_bytes(token), math.nan)
        return _logprob(self._tokenizer, token, self._request.prompt_scores[at - 1])


class Generation:
    """An answer being generated. Iterate over it for pieces of text; dropping it cancels it."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        loop: Loop,
        owner: object,
        chat: ChatPrompt | None,
        *,
        drafted: bool = False,
    ) -> None:
        self._request, self._tokenizer, self._drafted = request, tokenizer, drafted
        self._owner = owner  # This reference keeps the engine alive.
        self._loop, self._stream = loop, request.reader or AnswerText(tokenizer, None, ())
        self._pieces: list[str] = []  # the text of each token decoded so far, then that of the end
        self._yielded = 0
        self._decoding = threading.Lock()
        self._new_parser: Callable[[], ReplyParser] = chat.parser if chat else PlainParser
        self._markers = chat.markers if chat else frozenset()
        self._parser, self._polled = self._new_parser(), 0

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
            self._loop.check_may_wait()
            # The queue only wakes this thread, so an interruption loses no token.
            await_wakeup(self._request.wakeups)

    def __del__(self) -> None:
        self._request.cancel()

    def cancel(self) -> None:
        """Stop after the step under way, or sooner if that reads a prompt from disk. The text is kept."""
        self._request.cancel()

    def wait(self) -> None:
        """Block until the answer is complete, and raise the error that ended it, if one did."""
        if self._request.finish_reason is None:
            self._loop.check_may_wait()
            await_event(self._request.ended)
        if self._error is not None:
            raise self._error

    def notify(self, callback: Callable[[], object]) -> None:
        """Call `callback` now, and on the loop's thread whenever `poll` may have more.

        If it raises there, this answer ends with that error.
        """
        self._loop.check_process()
        self._request.on_progress = callback
        if self._request.finish_reason is not None:
            self._request.on_progress = None
        callback()

    def poll(self) -> list[Event]:
        """Return the events since the last call, without blocking. Only one reader may call it."""
        if not self._decode():
            self._loop.check_process()
        request = self._request
        events: list[Event] = []
        for index in range(self._polled, len(self._pieces)):
            self._polled += 1
            if request.top_logprobs is not None and index < len(request.generated):
                events.append(self._logprob(index))
            events += self._parse(self._parser, index)
            if index == len(request.generated):
                events.append(End(str(self.finish_reason), index, self._stream.stop_string, self._error))
        return events

    @property
    def reply(self) -> Reply:
        """The answer so far, divided into content, reasoning and tool calls."""
        self._decode()
        parser = self._new_parser()
        return Reply.of(part for index in range(len(self._pieces)) for part in self._parse(parser, index))

    @property
    def logprobs(self) -> list[Logprob]:
        """The log-probability of each of `token_ids`, if the `logprobs` option asked for them."""
        request = self._request
        return list(map(self._logprob, range(min(len(request.scores), len(request.generated)))))

    @property
    def prompt_logprobs(self) -> Sequence[Logprob]:
        """The prompt's tokens that are scored so far. Nothing predicts the first, so its value is NaN."""
        return _PromptLogprobs(self._request, self._tokenizer)

    @property
    def stop_logprob(self) -> Logprob | None:
        """The log-probability of the stop token that ended the answer, if `logprobs` were asked for."""
        token, scores = self._request.stop_token, self._request.scores
        return _logprob(self._tokenizer, token, scores[-1]) if token is not None and scores else None

    @property
    def stop_string(self) -> str | None:
        self._decode()
        return self._stream.stop_string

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
        """The number of tokens in the prompt as it was given."""
        return self._request.original_tokens or len(self._request.prompt)

    @property
    def kept_tokens(self) -> int | None:
        """The number of prompt tokens left after compression, or None if the prompt stayed whole."""
        return None if self._request.original_tokens is None else len(self._request.prompt)

    @property
    def cached_tokens(self) -> int:
        """The number of prompt tokens that came from the prefix cache and were not recomputed."""
        return self._request.cached_tokens

    @property
    def read_tokens(self) -> int:
        """The number of prompt tokens that are in the cache so far, `cached_tokens` included."""
        return self._request.read_tokens

    @property
    def finish_reason(self) -> str | None:
        """Why the answer ended (stop, length or cancelled), or None while it is being generated."""
        reason = self._request.finish_reason
        return "cancelled" if reason is not None and self._error is not None else reason

    @property
    def submitted_at(self) -> float:
        """When the request began, on the `time.perf_counter` clock that `token_times` also use."""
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

    @property
    def steps(self) -> int:
        """The number of forward passes that have given this answer tokens."""
        return self._request.steps

    @property
    def tokens_per_step(self) -> float | None:
        """With a draft, the mean number of tokens in each step after the first. A stop token counts."""
        request = self._request
        tokens = len(request.generated) + (request.stop_token is not None)
        return (tokens - 1) / (request.steps - 1) if self._drafted and request.steps > 1 else None

    @property
    def _error(self) -> BaseException | None:
        """The error of an answer that has ended. Its schema is checked here, off the loop's thread."""
        request = self._request
        if request.error is None and request.finish_reason == "stop" and (check := request.check_reply):
            try:
                check(self.reply)
            except SluiceError as error:
                request.error = error.with_traceback(None)
            request.check_reply = None
        return request.error

    def _parse(self, parser: ReplyParser, index: int) -> list[Part]:
        text, generated = self._pieces[index], self._request.generated
        if index == len(generated):
            cut = self._request.finish_reason != "stop" or self._stream.stop_string is not None
            return parser.push(text) + parser.finish(cut=cut)
        if generated[index] in self._markers:
            text += self._tokenizer.token_bytes(generated[index]).decode()
        return parser.push(text)

    def _logprob(self, index: int) -> Logprob:
        return _logprob(self._tokenizer, self._request.generated[index], self._request.scores[index])

    def _decode(self) -> bool:
        """Detokenize the new tokens, and return whether the answer has ended."""
        with self._decoding:
            ended, generated = self._request.finish_reason is not None, self._request.generated
            while len(self._pieces) < len(generated):
                self._pieces.append(self._stream.push(generated[len(self._pieces)]))
            if ended and len(self._pieces) == len(generated):
                self._pieces.append(self._stream.flush())
            return ended
