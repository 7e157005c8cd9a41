"""Text to tokens and back: the model's own vocabulary and chat template."""

from pathlib import Path

from sluice.checkpoint import Checkpoint
from sluice.text.chat import ChatTemplate
from sluice.text.folder_vocabulary import vocabulary_from_folder
from sluice.text.gguf_vocabulary import vocabulary_from_gguf
from sluice.text.tokenizer import TextStream, Tokenizer

__all__ = ["ChatTemplate", "TextStream", "Tokenizer", "load_text"]


def load_text(checkpoint: Checkpoint) -> tuple[Tokenizer, ChatTemplate]:
    source = checkpoint.text
    vocabulary = vocabulary_from_folder(source) if isinstance(source, Path) else vocabulary_from_gguf(source)
    tokenizer = Tokenizer(vocabulary, checkpoint.config.vocabulary, checkpoint.stop_ids)
    return tokenizer, ChatTemplate(checkpoint.name, vocabulary.template, vocabulary.roles, tokenizer)
