"""The public face of the engine."""

import os
import statistics
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from sluice.arguments import whole_number
from sluice.engine.generation import Generation
from sluice.engine.hardware import peak_ram
from sluice.engine.loaded import LoadedModel
from sluice.engine.plan import MemoryPlan
from sluice.engine.request import Request
from sluice.engine.runner import Runner
from sluice.engine.settings import check_settings
from sluice.errors import InputError
from sluice.sampling.options import OPTION_NAMES, resolve_sampling

DEFAULT_MAX_TOKENS = 2048
TIMED_STEPS = 5
_REQUEST_OPTIONS = ("max_tokens", "ignore_eos", "reuse_prefix", "token_filter")

Prompt = str | Iterable[int]
Message = Mapping[str, Any] | Sequence[str]
Callback = Callable[[str], object]


class Engine:
    """A loaded model. Calls from several threads are safe, and are batched together.

    The settings are quant, context, device, threads, vram, ram, cache_tokens and max_batch. Those given
    here are the defaults of every later `load`. docs/python.md describes them and the generation options.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        check_settings(**settings)
        self._settings = settings
        self._lock = threading.RLock()
        self._current: LoadedModel | None = None
        self._unload: Callable[[], object] = lambda: None
        if model is not None:
            self.load(model)

    def load(self, model: str | os.PathLike[str], **settings: Any) -> Self:
        """Load `model`, after freeing the one loaded before."""
        checked = check_settings(**self._settings | settings)
        with self._lock:
            self.close()
            self._current = LoadedModel(model, checked)
            self._unload = weakref.finalize(self, self._current.close)
        return self

    def close(self) -> None:
        """Free the model. Unfinished generations end with an error."""
        with self._lock:
            self._current = None
            self._unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Generating

    def generate(
        self, prompt: Prompt, *, callback: Callback | None = None, raw: bool = True, **options: Any
    ) -> str:
        """Continue `prompt`, passing each piece to `callback`. With `raw=False`, answer it as a chat turn."""
        return self.stream(prompt, raw=raw, **options)._finish(callback)

    def chat(self, messages: Iterable[Message], *, callback: Callback | None = None, **options: Any) -> str:
        """Answer a conversation of `(role, content)` pairs or OpenAI-style dicts."""
        return self.stream_chat(messages, **options)._finish(callback)

    def stream(self, prompt: Prompt, *, raw: bool = True, **options: Any) -> Generation:
        if raw:
            return self.stream_batch([prompt], **options)[0]
        return self.stream_chat([{"role": "user", "content": prompt}], **options)

    def stream_chat(self, messages: Iterable[Message], **options: Any) -> Generation:
        return self.stream(self._loaded.template.encode(_as_dicts(messages)), **options)

    def stream_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Generation]:
        """Start one generation for each prompt, all at the same step."""
        if isinstance(prompts, str):
            raise InputError("prompts is one string; give a list of prompts, or call stream")
        loaded = self._loaded
        requests = [_make_request(loaded, prompt, options) for prompt in prompts]
        generations = [Generation(request, loaded.tokenizer, self) for request in requests]
        loaded.loop.submit(requests)
        return generations

    # Tokens and logits

    def encode(self, text: str) -> list[int]:
        return _token_ids(self._loaded, text)

    def decode(self, token_ids: Iterable[int]) -> str:
        loaded = self._loaded
        return loaded.tokenizer.decode(_token_ids(loaded, list(token_ids)))

    def logits(self, token_ids: Prompt) -> Tensor:
        """float32 `[len(token_ids), vocabulary]` on the CPU: row i predicts token i + 1."""
        return torch.cat(list(self.iter_logits(token_ids)))

    def iter_logits(self, token_ids: Prompt) -> Iterator[Tensor]:
        """The rows of `logits` in consecutive blocks, so that they need not all be held at once."""
        loaded = self._loaded
        prompt = _checked_prompt(loaded, token_ids, answer_tokens=0)
        sampling = resolve_sampling({}, {}, loaded.plan.limits.vocabulary)
        request = Request(prompt, sampling, max_tokens=0, reuse_prefix=False)
        self._run(loaded, request)
        blocks = [block for chunk in request.hidden for block in chunk.split(loaded.plan.limits.outputs)]
        return (loaded.loop.call(partial(Runner.project, hidden=block)) for block in blocks)

    # Looking inside

    @property
    def plan(self) -> MemoryPlan:
        return self._loaded.plan

    @property
    def context(self) -> int:
        return self.plan.context

    @property
    def vocabulary_size(self) -> int:
        return self.plan.limits.vocabulary

    @property
    def device(self) -> str:
        return self.plan.device

    @property
    def description(self) -> str:
        return self._loaded.backend.description

    @property
    def has_chat_template(self) -> bool:
        return self._loaded.template.available

    def layer_times(self) -> list[tuple[str, float]]:
        """Seconds for each stage of a one-token step at the start of a sequence, each run by itself."""
        loaded = self._loaded
        options = {"max_tokens": TIMED_STEPS, "ignore_eos": True, "reuse_prefix": False}
        request = _make_request(loaded, [0], options)
        request.timed = True
        self._run(loaded, request)
        stages = zip(*request.stage_seconds, strict=True)
        return [(runs[0][0], statistics.median(seconds for _, seconds in runs)) for runs in stages]

    def peak_memory(self) -> tuple[int | None, int]:
        """The process's bytes of VRAM (None on the CPU) and its peak bytes of RAM."""
        return self._loaded.backend.device_usage(), peak_ram()

    @property
    def _loaded(self) -> LoadedModel:
        loaded = self._current
        if loaded is None:
            raise InputError("no model is loaded; pass one to Engine(...) or call load(...)")
        return loaded

    def _run(self, loaded: LoadedModel, request: Request) -> None:
        generation = Generation(request, loaded.tokenizer, self)
        loaded.loop.submit([request])
        generation._finish(None)


def _as_dicts(messages: Iterable[Message]) -> list[Mapping[str, Any]]:
    dicts = []
    for message in [messages] if isinstance(messages, str | Mapping) else messages:
        if isinstance(message, Mapping):
            dicts.append(message)
        elif isinstance(message, tuple | list) and len(message) == 2:
            dicts.append({"role": message[0], "content": message[1]})
        else:
            raise InputError(f"{message!r:.80} is no message; give a list of (role, content) pairs or dicts")
    return dicts


def _token_ids(loaded: LoadedModel, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        prompt = loaded.tokenizer.encode(prompt)
    if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
        raise InputError(f"the prompt is {prompt!r:.80}; give text or a list of token ids")
    highest = loaded.plan.limits.vocabulary - 1
    return [
        token
        if type(token) is int and 0 <= token <= highest
        else whole_number("a token id", token.tolist() if isinstance(token, Tensor) else token, 0, highest)
        for token in prompt
    ]


def _checked_prompt(loaded: LoadedModel, prompt: Prompt, answer_tokens: int) -> list[int]:
    tokens, context = _token_ids(loaded, prompt), loaded.plan.context
    if not tokens:
        raise InputError("the prompt is empty; give at least one token")
    if len(tokens) + answer_tokens > context:
        raise InputError(
            f"the prompt has {len(tokens)} tokens, too many for a context of {context}; "
            "shorten it or raise --context"
        )
    return tokens


def _make_request(loaded: LoadedModel, prompt: Prompt, options: Mapping[str, Any]) -> Request:
    known = (*OPTION_NAMES, *_REQUEST_OPTIONS)
    if unknown := sorted(options.keys() - known):
        raise InputError(f"there is no option {unknown[0]!r}; the options are {', '.join(known)}")
    given = {name: value for name, value in options.items() if value is not None}
    if "token_filter" in given and not callable(given["token_filter"]):
        raise InputError(f"token_filter is {given['token_filter']!r:.80}; give a function")
    tokens = _checked_prompt(loaded, prompt, answer_tokens=1)
    max_tokens = whole_number("max_tokens", given.get("max_tokens", DEFAULT_MAX_TOKENS), 1)
    return Request(
        tokens,
        resolve_sampling(given, loaded.stated_sampling, loaded.plan.limits.vocabulary),
        min(max_tokens, loaded.plan.context - len(tokens)),
        stop_ids=frozenset() if given.get("ignore_eos") else loaded.tokenizer.stop_ids,
        reuse_prefix=bool(given.get("reuse_prefix", True)),
        token_filter=given.get("token_filter"),
    )
