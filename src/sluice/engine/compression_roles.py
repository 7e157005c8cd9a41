"""The roles in a raw prompt that spells a conversation, told from control tokens and the words by them."""

import re
from collections.abc import Sequence

from sluice.engine.compression_parts import Kind, Passage
from sluice.text.vocabulary import END_OF_TURN

_ROLES = {
    **dict.fromkeys(("system", "developer", "tools", "available_tools", "tool_declare"), Kind.FIXED),
    **dict.fromkeys(("user", "human"), Kind.USER),
    **dict.fromkeys(("assistant", "model"), Kind.ASSISTANT),
    **dict.fromkeys(("tool", "ipython", "tool_response", "document", "documents"), Kind.RESULT),
}
_MARKERS = (  # what a control token's spelling may hold; the first that it does decides
    (re.compile(r"\A(\[/|</)(?!inst)"), Kind.PLAIN),
    (re.compile(r"tool.(output|response|result)"), Kind.RESULT),
    (re.compile(r"system|developer|tools|tool.call|python_tag"), Kind.FIXED),
    (re.compile(r"assistant|\[/inst"), Kind.ASSISTANT),
    (re.compile(r"user|\[inst"), Kind.USER),
)
_HEADER = re.compile(r"(\w{1,20})(?:\n|\Z)")


def raw_passages(runs: Sequence[str], controls: Sequence[str]) -> list[Passage]:
    """`controls` are the spellings of the tokens between the `runs` of text."""
    passages, kind = [Passage(runs[0], Kind.PLAIN)], Kind.PLAIN
    for control, run in zip(controls, runs[1:], strict=True):
        marked = next((each for pattern, each in _MARKERS if pattern.search(control.lower())), None)
        if marked is Kind.USER and len(passages) == 2 and passages[1].kind is Kind.PLAIN:
            passages[1] = passages[1]._replace(kind=Kind.FIXED)  # DeepSeek's system prompt has no marker
        kind, start = Kind.PLAIN if control in END_OF_TURN else marked or kind, 0
        if (header := _HEADER.match(run)) and header[1].lower() in _ROLES:
            kind, start = _ROLES[header[1].lower()], header.end()
        passages.append(Passage(run, kind, start))
    if kind is Kind.ASSISTANT:  # the answer continues it
        passages[-1] = passages[-1]._replace(kind=Kind.FIXED)
    return passages
