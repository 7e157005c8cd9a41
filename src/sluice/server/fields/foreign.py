"""Refuses the fields of llama-server and vLLM that would change an answer and that Sluice lacks.

A field is accepted if its value leaves the feature off, because front ends send all their settings in every
request. A field that only tunes such a feature, like `mirostat_tau`, has no effect while that is off.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sluice.server.errors import unsupported

_SAMPLERS = "use temperature, top_k, top_p and min_p"
_PENALTIES = "use repetition_penalty, presence_penalty and frequency_penalty"
_LOGPROBS = "ask for logprobs"
_USUAL_ORDER = {"top_k": "k", "top_p": "p", "min_p": "m", "temperature": "t"}  # llama.cpp's names and letters


def _at_most(limit: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, int | float) and value <= limit


def _one_of(*values: object) -> Callable[[Any], bool]:
    return lambda value: value in values


def _usual_order(samplers: Any) -> bool:
    """Checks the order of Sluice's samplers. The others are off or refused, so their places do not matter."""
    usual = list(_USUAL_ORDER.values() if isinstance(samplers, str) else _USUAL_ORDER)
    return isinstance(samplers, str | list) and [name for name in samplers if name in usual] in ([], usual)


class _Feature(NamedTuple):
    remedy: str = "leave it out"
    is_off: Callable[[Any], bool] = lambda value: not value


_FEATURES = {
    # llama-server
    "typical_p": _Feature(_SAMPLERS, lambda value: isinstance(value, int | float) and value >= 1),
    "tfs_z": _Feature(_SAMPLERS, _one_of(0, 1)),
    "top_n_sigma": _Feature(_SAMPLERS, _at_most(0)),
    "adaptive_target": _Feature(_SAMPLERS, lambda value: isinstance(value, int | float) and value < 0),
    "dynatemp_range": _Feature(_SAMPLERS, _at_most(0)),
    "xtc_probability": _Feature(_SAMPLERS),
    "mirostat": _Feature(_SAMPLERS),
    "min_keep": _Feature(_SAMPLERS, _at_most(1)),
    "samplers": _Feature("the order of the samplers is fixed, so leave it out", _usual_order),
    "dry_multiplier": _Feature(_PENALTIES),
    "n_probs": _Feature(_LOGPROBS),
    "post_sampling_probs": _Feature(_LOGPROBS),
    "return_tokens": _Feature(_LOGPROBS),
    "n_indent": _Feature("use stop"),
    "t_max_predict_ms": _Feature("use max_tokens", _at_most(0)),
    "grammar_lazy": _Feature("use tools with strict, or a grammar for the whole answer"),
    "reasoning_format": _Feature("read the reasoning from its own field", _one_of("auto", "deepseek")),
    "reasoning_budget_message": _Feature(),
    "response_fields": _Feature(),
    "lora": _Feature("give the adapter's name as the model"),
    # vLLM
    "use_beam_search": _Feature("ask for n answers and choose among them"),
    "allowed_token_ids": _Feature("use guided_choice or logit_bias"),
    "bad_words": _Feature("ban their tokens with logit_bias"),
    "logits_processors": _Feature(),
    "repetition_detection": _Feature(_PENALTIES),
    "watermarking": _Feature(),
    "include_stop_str_in_output": _Feature("add the stop string in the client"),
    "skip_special_tokens": _Feature("control tokens are listed in logprobs, so ask for those", _one_of(True)),
    "include_reasoning": _Feature("drop the reasoning in the client, or turn it off", _one_of(True)),
    "truncate_prompt_tokens": _Feature("shorten the prompt in the client, or serve with --compress"),
    "prompt_logprobs": _Feature("ask /v1/completions for echo with logprobs", _one_of()),
    "logprob_token_ids": _Feature(_LOGPROBS),
    "return_token_ids": _Feature("ask /tokenize"),
    "return_tokens_as_token_ids": _Feature("ask /tokenize"),
    "return_prompt_text": _Feature("ask /tokenize and /detokenize"),
    "prompt_embeds": _Feature("send text or token ids"),
    "documents": _Feature("put them in a message, or in chat_template_kwargs"),
    "chat_template": _Feature("serve with --chat-template"),
    "guided_whitespace_pattern": _Feature(),
    "structural_tag": _Feature("use tools with strict"),
    "priority": _Feature("requests are served in turn, so leave it out"),
    "kv_transfer_params": _Feature(),
    "ec_transfer_params": _Feature(),
    "vllm_xargs": _Feature(),
}


def refuse_foreign(body: Mapping[str, Any]) -> None:
    for name, feature in _FEATURES.items():
        if (value := body.get(name)) is not None and not feature.is_off(value):
            raise unsupported(name, f"{name} with the value {value!r:.40}", feature.remedy)
