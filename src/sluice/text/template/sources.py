"""Supplies a chat template that is not the model's own: the user's file, or an assumed one."""

from sluice.errors import InputError
from sluice.text.tokenizer.vocabulary import GEMMA_4_TURN, Vocabulary
from sluice.util.text_files import file_text

_CHATML = r"""{% for turn in messages %}
{% if turn.role == 'tool' %}
{{- '' if loop.previtem and loop.previtem.role == 'tool' else '<|im_start|>user' }}
{{- '\n<tool_response>\n' + turn.content + '\n</tool_response>' }}
{{- '' if loop.nextitem and loop.nextitem.role == 'tool' else '<|im_end|>\n' -}}
{% else %}
{{- '<|im_start|>' + turn.role + '\n' + turn.content -}}
{% for call in turn.tool_calls %}
{{- '\n' if turn.content or not loop.first }}
{{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' -}}
{% endfor %}
{{- '<|im_end|>\n' -}}
{% endif %}
{% endfor %}
{{- '<|im_start|>assistant\n' -}}"""
_CHATML_REASONING = r"{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
_GEMMA_4 = r"""{# The model reasons after <|channel>thought. #}
{% set opening = [] if messages[0].role == 'system' or not enable_thinking else [{'role': 'system'}] %}
{{- bos_token -}}
{% for turn in opening + messages %}
{{- '<|turn>' + ('model' if turn.role == 'assistant' else turn.role) + '\n' -}}
{{- '<|think|>\n' if loop.first and enable_thinking -}}
{{- turn.content | default('') | trim + '<turn|>\n' -}}
{% endfor %}
{{- '<|turn>model\n' -}}"""


def given_template(path: str) -> str:
    """Return the text of a template file. Any text is valid Jinja, so it must also mention the messages."""
    text = file_text(path)
    if "messages" not in text or "{%" not in text:
        raise InputError(f"{path} is not a chat template; give a Jinja file that prints `messages`")
    return text


def assumed_template(vocabulary: Vocabulary, stop_ids: frozenset[int]) -> tuple[str, str | None]:
    """Return a name and a template for a model that stops at a known end of turn, unlike a base model."""
    token_id = vocabulary.backend.token_to_id
    if token_id("<|im_start|>") is not None and token_id("<|im_end|>") in stop_ids:
        return "ChatML", _CHATML if token_id("<think>") is None else _CHATML + _CHATML_REASONING
    if token_id(GEMMA_4_TURN) is not None and token_id("<turn|>") in stop_ids:
        return "Gemma 4's turns", _GEMMA_4
    return "", None
