"""Supplies a chat template that is not the model's own: the user's file, or an assumed one."""

from sluice.errors import InputError
from sluice.text.tokenizer.vocabulary import Vocabulary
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


def given_template(path: str) -> str:
    """Return the text of a template file. Any text is valid Jinja, so it must also mention the messages."""
    text = file_text(path)
    if "messages" not in text or "{%" not in text:
        raise InputError(f"{path} is not a chat template; give a Jinja file that prints `messages`")
    return text


def assumed_template(vocabulary: Vocabulary, stop_ids: frozenset[int]) -> str | None:
    """Return ChatML for a model that stops at ChatML's end of turn, which a base model does not."""
    start, end, think = map(vocabulary.backend.token_to_id, ("<|im_start|>", "<|im_end|>", "<think>"))
    if start is None or end not in stop_ids:
        return None
    return _CHATML if think is None else _CHATML + _CHATML_REASONING
