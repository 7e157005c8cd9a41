"""What a caller passes, checked: prompts, messages and generation options."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from sluice.arguments import check_names, whole_number
from sluice.engine.loaded import LoadedModel
from sluice.engine.request import Request
from sluice.errors import InputError
from sluice.sampling.options import OPTION_NAMES, resolve_sampling

DEFAULT_MAX_TOKENS = 2048
_OPTIONS = (*OPTION_NAMES, "max_tokens", "ignore_eos", "reuse_prefix", "keep_prefix", "token_filter")

Prompt = str | Iterable[int]
Message = Mapping[str, Any] | Sequence[str]


def as_list(items: object, expected: str) -> list[Any]:
    """The items of a collection. A string, bytes or a mapping is one thing, and is refused."""
    if isinstance(items, Tensor):
        items = items.tolist()
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"{items!r:.80} is not {expected}")
    return list(items)


def as_dicts(messages: Iterable[Message]) -> list[Any]:
    """Turn pairs into dicts. The chat template checks what each one holds."""
    expected = "a conversation; give a list of (role, content) pairs or of dicts with those keys"
    return [
        {"role": message[0], "content": message[1]}
        if isinstance(message, tuple | list) and len(message) == 2
        else message
        for message in as_list(messages, expected)
    ]


def checked_ids(loaded: LoadedModel, token_ids: Iterable[int]) -> list[int]:
    highest = loaded.plan.limits.vocabulary - 1
    return [
        token
        if type(token) is int and 0 <= token <= highest
        else whole_number("a token id", token, 0, highest)
        for token in as_list(token_ids, "a list of token ids")
    ]


def checked_prompt(loaded: LoadedModel, prompt: Prompt, answer_tokens: int) -> list[int]:
    tokens = loaded.tokenizer.encode(prompt) if isinstance(prompt, str) else checked_ids(loaded, prompt)
    if not tokens:
        raise InputError("the prompt is empty; give at least one token")
    if len(tokens) + answer_tokens > loaded.plan.context:
        raise InputError(
            f"the prompt has {len(tokens)} tokens, too many for a context of {loaded.plan.context}; "
            "shorten it or raise --context"
        )
    return tokens


def make_request(loaded: LoadedModel, prompt: Prompt, options: Mapping[str, Any]) -> Request:
    check_names("option", options, _OPTIONS)
    given = {name: value for name, value in options.items() if value is not None}
    if "token_filter" in given and not callable(given["token_filter"]):
        raise InputError(f"token_filter is {given['token_filter']!r:.80}; give a function")
    tokens = checked_prompt(loaded, prompt, answer_tokens=1)
    max_tokens = whole_number("max_tokens", given.get("max_tokens", DEFAULT_MAX_TOKENS), 1)
    return Request(
        tokens,
        resolve_sampling(given, loaded.stated_sampling, loaded.plan.limits.vocabulary),
        min(max_tokens, loaded.plan.context - len(tokens)),
        stop_ids=frozenset() if given.get("ignore_eos") else loaded.tokenizer.stop_ids,
        reuse_prefix=bool(given.get("reuse_prefix", True)),
        keep_prefix=bool(given.get("keep_prefix", True)),
        token_filter=given.get("token_filter"),
    )
