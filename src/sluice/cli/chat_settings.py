"""The chat's /set."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sluice.cli.answer_options import ReasoningOptions
from sluice.cli.conversation import Conversation
from sluice.cli.options import SamplingOptions
from sluice.errors import InputError
from sluice.util.arguments import check_names
from sluice.util.options import options_of

# A logit bias names one model's tokens, so it is only ever a flag.
SETTABLE = {
    name: option
    for name, option in {**SamplingOptions.table, **options_of(ReasoningOptions)}.items()
    if name != "logit_bias"
}
DEFAULT = "default"
_ALIASES = {"temp": "temperature", "repeat_penalty": "repetition_penalty", "num_predict": "max_tokens"}
_SWITCH = {"on": True, "true": True, "off": False, "false": False}


def change(conversation: Conversation, words: str) -> str:
    """Apply what follows /set, which may be spelled as in Ollama. Return the name of what was set."""
    name, value = first_word(words)
    if name == "parameter":
        name, value = first_word(value)
    name = name.lstrip("-").replace("-", "_")
    name = _ALIASES.get(name, name)
    if name == "nothink":
        name, value = "think", "off"
    if name in ("think", "thinking", "reasoning"):
        value = value.lower() or "on"
        name = "reasoning" if value in (*_SWITCH, DEFAULT) else "reasoning_effort"
    if name in ("num_ctx", "context"):
        raise InputError("the context is fixed when a model loads; /save, and start again with -c")
    check_names("setting", [name], ["system", *SETTABLE])
    if not value:
        raise InputError(f"/set {name} needs a value; give one, or `{DEFAULT}`")

    if name == "system":
        conversation.system = None if value.lower() == DEFAULT else unquoted(value)
        return name
    given = {} if value.lower() == DEFAULT else checked({name: _parsed(value)})
    # A switch and an effort could contradict each other, so either replaces both.
    replaced = ("reasoning", "reasoning_effort") if name in ("reasoning", "reasoning_effort") else (name,)
    conversation.options = {key: old for key, old in conversation.options.items() if key not in replaced}
    conversation.options |= given
    return name


def rows(conversation: Conversation) -> dict[str, str]:
    values = {"system": conversation.system} | {name: conversation.options.get(name) for name in SETTABLE}
    return {name: _spelled(value) for name, value in values.items()}


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    check_names("setting", options, list(SETTABLE))
    return {name: SETTABLE[name].check(name, value) for name, value in options.items()}


def first_word(text: str) -> tuple[str, str]:
    """Return the first word in lower case, and the rest as it is."""
    word, rest = [*text.split(maxsplit=1), "", ""][:2]
    return word.lower(), rest


def unquoted(text: str) -> str:
    for quote in ('"""', '"', "'"):
        inner = text.removeprefix(quote).removesuffix(quote)
        if text == quote + inner + quote and quote not in inner:
            return inner
    return text


def _parsed(value: str) -> object:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    return _SWITCH.get(value.lower(), value)


def _spelled(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return DEFAULT if value is None else str(value)
