"""Turns text into tokens and back, with the model's own tokenizer and chat template."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sluice.catalog.templates import DEFAULT, TOOL_USE, named_templates
from sluice.checkpoint import Checkpoint
from sluice.text.template.chat import ChatTemplate
from sluice.text.template.sources import assumed_template, given_template
from sluice.text.tokenizer.folder_vocabulary import vocabulary_from_folder
from sluice.text.tokenizer.gguf_vocabulary import vocabulary_from_gguf
from sluice.text.tokenizer.tokenizer import TextStream, Tokenizer
from sluice.text.tokenizer.vocabulary import Vocabulary
from sluice.util.collector import gc_paused

__all__ = ["ChatTemplate", "TextStream", "Tokenizer", "load_text", "read_vocabulary"]


def read_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    source = checkpoint.text
    with gc_paused():  # The merges alone are several hundred thousand tuples.
        return vocabulary_from_folder(source) if isinstance(source, Path) else vocabulary_from_gguf(source)


def load_text(
    checkpoint: Checkpoint,
    template_file: str | None = None,
    grammar_schema: Callable[[Any], Any] = lambda schema: schema,
    vocabulary: Vocabulary | None = None,
) -> tuple[Tokenizer, ChatTemplate]:
    """Load the tokenizer and chat template. `template_file` replaces the model's own, and is tried at once.

    A caller that uses tool-call grammars passes `sampling.schemas.loosened` as `grammar_schema`.
    """
    source, vocabulary = checkpoint.text, vocabulary or read_vocabulary(checkpoint)
    preset = checkpoint.preset
    tokenizer = Tokenizer(
        vocabulary, checkpoint.config.vocabulary, checkpoint.stop_ids, preset.options.get("stop", ())
    )
    named = named_templates(source) if template_file is None else {DEFAULT: given_template(template_file)}
    # Ollama keeps its templates outside its GGUFs, whereas a folder without one holds a base model.
    is_bare = not isinstance(source, Path) and not named.keys() & {DEFAULT, TOOL_USE}
    assumed, roles, in_go = "", vocabulary.roles, is_bare and bool(preset.go_template)
    fallback: str | None = None
    if in_go:  # Such a template leaves the BOS to the tokenizer.
        fallback, roles = preset.go_template, roles if vocabulary.bos_ids else {}
    elif is_bare:
        assumed, fallback = assumed_template(vocabulary, checkpoint.stop_ids)
    template = ChatTemplate(
        checkpoint.name if template_file is None else template_file,
        named.get(DEFAULT, fallback),
        roles,
        tokenizer,
        tool_source=named.get(TOOL_USE),
        assumed=assumed,
        in_go=in_go,
        preset=preset,
        grammar_schema=grammar_schema,
    )
    if template_file is not None:
        template.prepare([{"role": "user", "content": "Hello"}], {})
    return tokenizer, template
