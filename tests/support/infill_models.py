"""Tiny models that have Qwen's fill-in-the-middle tokens."""

import shutil

import tokenizers

MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
PREFIX, SUFFIX, MIDDLE, REPOSITORY, SEPARATOR = range(505, 510)


def with_markers(model, folder):
    """Copy a tiny model's folder, and return the copy. As in Qwen's, the tokens are not flagged special."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in MARKERS])
    assert tokenizer.token_to_id(MARKERS[0]) == PREFIX
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
