"""Finds a model's fill-in-the-middle tokens, in a GGUF's metadata or by their spelling."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from sluice.checkpoint import Checkpoint
from sluice.text.tokenizer.bpe import Kind
from sluice.text.tokenizer.folder_vocabulary import vocabulary_from_folder
from sluice.util.fields import Fields

MISTRAL_SUFFIX = "[SUFFIX]"
SPELLINGS = (  # the tokens before the prefix, the suffix and the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
    ("[PREFIX]", MISTRAL_SUFFIX),  # Mistral
)
REPOSITORIES = ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>")
FILE_SEPARATORS = ("<|file_sep|>",)
ENDS = (  # Each of these also shows that the middle is over.
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>", "[MIDDLE]"),
    *("<|file_separator|>", "<file_sep>", "<repo_name>", "<|reponame|>", "<filename>", "<|filename|>"),
)
KEYS = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))  # a GGUF's, and their old names


@dataclass(frozen=True)
class Markers:
    prefix: int
    suffix: int
    middle: int | None  # Without one, the suffix comes first and the model continues the prefix.
    repository: int | None
    file_separator: int | None
    ids: frozenset[int]  # all of the above, and the other tokens that end a middle


def find_markers(checkpoint: Checkpoint, id_of: Callable[[str], int | None]) -> Markers | None:
    """`id_of` looks a spelling up in the checkpoint's vocabulary."""
    source, size = checkpoint.text, checkpoint.config.vocabulary

    def stated(names: Iterable[str]) -> list[int]:
        found = () if isinstance(source, Path) else (_stated(source, name) for name in names)
        return [token for token in found if token is not None and token < size]

    def spelled(spellings: Iterable[str]) -> list[int]:
        return [token for token in map(id_of, spellings) if token is not None and token < size]

    candidates = [*((names, stated(names)) for names in KEYS), *((each, spelled(each)) for each in SPELLINGS)]
    if (main := next((ids for names, ids in candidates if len(ids) == len(names)), None)) is None:
        return None
    repositories = stated(["fim_rep"]) + spelled(REPOSITORIES)
    separators = stated(["fim_sep"]) + spelled(FILE_SEPARATORS)
    return Markers(
        main[0],
        main[1],
        None if main[1] == id_of(MISTRAL_SUFFIX) else main[2],
        next(iter(repositories), None),
        next(iter(separators), None),
        frozenset([*main, *repositories, *separators, *stated(["fim_pad", "eot"]), *spelled(ENDS)]),
    )


def has_markers(checkpoint: Checkpoint) -> bool:
    """Say whether a model that is not loaded can fill in the middle. A GGUF's tokenizer need not be built."""
    if isinstance(source := checkpoint.text, Path):
        return find_markers(checkpoint, vocabulary_from_folder(source).backend.token_to_id) is not None
    ids = {token: index for index, token in enumerate(source.array("tokenizer.ggml.tokens", str))}
    return find_markers(checkpoint, ids.get) is not None


def _stated(metadata: Fields, name: str) -> int | None:
    """Converters have given other models CodeLlama's ids, which are ordinary tokens there."""
    token, kinds = (metadata.get(f"tokenizer.ggml.{key}") for key in (f"{name}_token_id", "token_type"))
    if type(token) is not int or not isinstance(kinds, list) or not 0 <= token < len(kinds):
        return None
    return token if kinds[token] in (Kind.CONTROL, Kind.USER_DEFINED) else None
