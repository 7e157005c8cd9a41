"""Checks a caller's prompts, messages and generation options, and makes requests of them."""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from sluice.engine.answer_rules import RULE_OPTIONS, AnswerRules
from sluice.engine.compression import COMPRESSION_OPTIONS, CompressiblePrompt, compression_policy
from sluice.engine.loaded import LoadedModel
from sluice.engine.prompts import PreparedPrompt, RenderedPrompt, check_fits, prepare_infill, refuse_oversized
from sluice.errors import InputError
from sluice.kernels.scores import MAX_TOP
from sluice.runtime.prompt_images import PromptImages
from sluice.runtime.request import Request
from sluice.sampling import schemas
from sluice.sampling.options import MAX_TOKENS, SAMPLING_OPTIONS, resolve_sampling
from sluice.text.infill import Gap
from sluice.text.parsers.stops import AnswerText, check_stops
from sluice.text.template.chat_prompt import CHAT_OPTIONS, ChatPrompt
from sluice.util.arguments import check_names, whole_number

MAX_STOP_TOKEN_IDS = 32  # A draft's tables hold 64 stop tokens, including the model's own.
_OPTIONS = (
    *SAMPLING_OPTIONS,
    *RULE_OPTIONS,
    *COMPRESSION_OPTIONS,
    "max_tokens",
    "stop",
    "stop_token_ids",
    "logprobs",
    "prompt_logprobs",
    "ignore_eos",
    "reuse_prefix",
    "keep_prefix",
    "cache_salt",
    "lora",
    "token_filter",
)

Prompt = str | Iterable[int]
Message = Mapping[str, Any] | Sequence[str]


def as_list(items: object, expected: str) -> list[Any]:
    """Return the items of a collection. A string, bytes or a mapping counts as one item, and is refused."""
    if isinstance(items, Tensor):
        items = items.tolist()
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"{items!r:.80} is not {expected}")
    return list(items)


def _as_dicts(messages: Iterable[Message]) -> list[Any]:
    """Turn `(role, content)` pairs into dicts. The chat template checks what each one holds."""
    expected = "a conversation; give a list of (role, content) pairs or of dicts with those keys"
    return [
        {"role": message[0], "content": message[1]}
        if isinstance(message, tuple | list) and len(message) == 2
        else message
        for message in as_list(messages, expected)
    ]


def checked_ids(loaded: LoadedModel, token_ids: Iterable[int]) -> list[int]:
    highest = loaded.plan.limits.vocabulary - 1
    tokens = as_list(token_ids, "a list of token ids")
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) <= highest:
        return tokens  # This check runs no Python for each token.
    return [whole_number("a token id", token, 0, highest) for token in tokens]


def checked_prompt(loaded: LoadedModel, prompt: Prompt, answer_tokens: int) -> list[int]:
    if isinstance(prompt, str):
        refuse_oversized(loaded, prompt)
    tokens = loaded.tokenizer.encode(prompt) if isinstance(prompt, str) else checked_ids(loaded, prompt)
    check_fits(loaded, len(tokens), answer_tokens)
    return tokens


def chat_content(messages: Iterable[Message], options: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the messages and the chat options, as the chat template takes them."""
    schemas.check_depth("tools", options.get("tools"))
    return _as_dicts(messages), {name: options.get(name) for name in CHAT_OPTIONS}


def prepare_chat(
    loaded: LoadedModel, messages: Iterable[Message], options: Mapping[str, Any]
) -> PreparedPrompt:
    check_names("option", options, (*_OPTIONS, *CHAT_OPTIONS))
    return _prepare(loaded, options, *chat_content(messages, options))


def prepare_prompt(loaded: LoadedModel, prompt: Prompt, options: Mapping[str, Any]) -> PreparedPrompt:
    check_names("option", options, (*_OPTIONS, "suffix"))
    if (suffix := options.get("suffix")) is not None:
        if not (isinstance(prompt, str) and isinstance(suffix, str)):
            raise InputError("filling in the middle takes text; give the prompt and the suffix as strings")
        compression_policy(loaded, options)
        return prepare_infill(loaded, Gap(prompt, suffix))
    return _prepare(loaded, options, prompt if isinstance(prompt, str) else checked_ids(loaded, prompt), None)


def _prepare(
    loaded: LoadedModel, options: Mapping[str, Any], content: str | list[Any], chat: Mapping[str, Any] | None
) -> PreparedPrompt:
    started, (keep, above) = time.perf_counter(), compression_policy(loaded, options)
    rendered = RenderedPrompt(loaded, content, chat, partial(refuse_oversized, loaded, keep=keep))
    if rendered.chat and rendered.chat.has_images:
        keep, above = compression_policy(loaded, options, has_images=True)
    if keep < 1:
        return CompressiblePrompt(rendered, started, keep, above)
    return PreparedPrompt(rendered, started, rendered.encode())


def make_request(prompt: PreparedPrompt, options: Mapping[str, Any]) -> Request:
    """Check the options before any compression, so that a mistake does not wait for the scorer."""
    loaded, stated = prompt.loaded, prompt.loaded.stated_options
    given = {name: value for name, value in options.items() if value is not None}
    if "token_filter" in given and not callable(given["token_filter"]):
        raise InputError(f"token_filter is {given['token_filter']!r:.80}; give a function")
    logprobs, prompt_logprobs = (
        whole_number(name, given[name], 0, MAX_TOP) if name in given else None
        for name in ("logprobs", "prompt_logprobs")
    )
    limit = given.get("max_tokens", stated.get("max_tokens"))
    if prompt_logprobs is not None and type(limit) is int and limit == 0:
        max_tokens = prompt.answer_tokens = 0
    else:
        max_tokens = MAX_TOKENS.resolve("max_tokens", limit)
    sampling = resolve_sampling(given, stated, loaded.plan.limits.vocabulary)
    # The tokenizer has made stop tokens of the model's other stop strings.
    texts = [text for text in stated.get("stop", ()) if text not in loaded.tokenizer.control_spellings]
    stops, rules = (
        check_stops(given.get("stop", () if given.get("ignore_eos") else texts)),
        AnswerRules(given),
    )
    stop_ids = frozenset(checked_ids(loaded, given.get("stop_token_ids", ())))
    if len(stop_ids) > MAX_STOP_TOKEN_IDS:
        raise InputError(f"stop_token_ids has {len(stop_ids)} ids; give at most {MAX_STOP_TOKEN_IDS}")
    if rules.min_tokens > max_tokens:
        raise InputError(f"min_tokens is {rules.min_tokens} and max_tokens is {max_tokens}; raise max_tokens")
    adapter = loaded.adapters.number(given.get("lora"))
    tokens, chat, original_tokens, infill = prompt.encoded()
    has_form = rules.has_form(chat)
    if rules.has_grammar(chat) or not given.get("ignore_eos"):
        stop_ids |= loaded.tokenizer.stop_ids  # A grammar can end an answer only with one of these.
        stop_ids |= infill.stop_ids if infill else frozenset()
    # An answer under a grammar, or in a gap, is detokenized by itself and not as the prompt's continuation.
    context = None if has_form or (infill and infill.opens_gap) else tokens
    reasoning = chat.reasoning if chat else None
    new_text = partial(AnswerText, loaded.tokenizer, context, stops, reasoning, rules.min_tokens)
    request = Request(
        tokens,
        sampling,
        min(max_tokens, loaded.plan.context - len(tokens)),
        stop_ids=stop_ids,
        reuse_prefix=bool(given.get("reuse_prefix", True)),
        keep_prefix=bool(given.get("keep_prefix", True)),
        salts={0: _salt(given["cache_salt"])} if given.get("cache_salt") else {},
        token_filter=given.get("token_filter"),
        constraint=rules.constraint(prompt, stop_ids),
        check_reply=rules.check(chat),
        stop_finder=new_text() if stops else None,
        reader=new_text(),
        top_logprobs=logprobs,
        prompt_top_logprobs=prompt_logprobs,
        original_tokens=original_tokens,
    )
    add_images(request, loaded, chat)
    request.adapter, request.salts = adapter, loaded.adapters.salted(adapter, request.salts)
    if original_tokens:
        request.submitted_at = prompt.prepared_at
    if (loaded.plan.state_slots or loaded.plan.limits.windows) and request.reuse_prefix:
        if chat:
            request.snapshot_positions = chat.snapshot_positions()
        elif infill:
            request.snapshot_positions = infill.snapshot_positions
    return request


def add_images(request: Request, loaded: LoadedModel, chat: ChatPrompt | None) -> None:
    if chat and (runs := chat.tokenize().image_runs):
        assert loaded.image_encoder is not None
        request.images = PromptImages(loaded.image_encoder.vision, runs, loaded.image_encoder.start)
        request.salts = request.images.salted(request.salts)


def _salt(salt: object) -> bytes:
    if not isinstance(salt, str):
        raise InputError(f"cache_salt must be a string, not {type(salt).__name__}")
    return salt.encode(errors="surrogatepass")
