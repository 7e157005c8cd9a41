"""An answer's text, cut before the first of its stop strings however that falls across tokens."""

from collections.abc import Sequence

from sluice.errors import InputError
from sluice.text.tokenizer import Tokenizer

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


def check_stops(stop: object) -> tuple[str, ...]:
    """Empty strings, which some clients send for none, are left out."""
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(one, str) for one in stops):
        raise InputError(f"stop is {stop!r:.80}; give a string or a list of strings")
    if len(stops) > MAX_STOPS or any(len(one) > MAX_STOP_LENGTH for one in stops):
        raise InputError(f"give at most {MAX_STOPS} stop strings of at most {MAX_STOP_LENGTH:,} characters")
    return tuple(filter(None, stops))


class AnswerText:
    """Text that may be the start of a stop string waits. No stop string reaches across a control token."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] | None, stops: tuple[str, ...]) -> None:
        self._stream, self._controls, self._stops = tokenizer.stream(context), tokenizer.control_ids, stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self.stop_string: str | None = None

    def push(self, token: int) -> str:
        text = self._stream.push(token)
        return self._release(text, final=token in self._controls) if self._stops else text

    def flush(self) -> str:
        return self._release(self._stream.flush(), final=True)

    def _release(self, text: str, final: bool) -> str:
        if self.stop_string is not None:
            return ""
        text, self._held = self._held + text, ""
        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, at, self.stop_string = min(found)  # the one that was complete first
            return text[:at]
        for at, character in enumerate("" if final else text):
            if character in self._initials and any(stop.startswith(text[at:]) for stop in self._stops):
                self._held = text[at:]
                return text[:at]
        return text
