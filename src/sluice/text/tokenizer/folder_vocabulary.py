"""Reads the vocabulary of a Hugging Face folder."""

import base64
from itertools import takewhile
from pathlib import Path

import tokenizers

from sluice.catalog.files import read_json, read_text
from sluice.errors import ModelError
from sluice.text.tokenizer import bpe
from sluice.text.tokenizer.bpe import BYTE_OF, SPACE, Kind
from sluice.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from sluice.text.tokenizer.sentencepiece_file import Pieces, read_pieces
from sluice.text.tokenizer.vocabulary import Vocabulary, needs_bos
from sluice.util.fields import REDOWNLOAD, Fields

ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
CLASS_PRE_TOKENIZERS = {"Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}
MAX_ID = 1 << 21

Table = dict[int, tuple[str, int]]  # each token's spelling and kind, by its id

_SPELLINGS = {byte: character for character, byte in BYTE_OF.items()}


def vocabulary_from_folder(folder: Path) -> Vocabulary:
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    roles = _roles(read_json(folder / "special_tokens_map.json", optional=True)) | _roles(settings)
    added, space_prefix = _added_tokens(settings), False
    if (folder / "tokenizer.json").exists():
        backend = _from_json(folder / "tokenizer.json", added)
        probe = backend.encode("a")
        bos_ids = probe.ids[: len(list(takewhile(bool, probe.special_tokens_mask)))]
    elif (folder / "vocab.json").exists():
        backend, bos_ids = _from_merges(folder, settings, added, set(roles.values())), []
    elif (folder / "tokenizer.model").exists():
        pieces = read_pieces(folder / "tokenizer.model")
        space_prefix = settings.flag("add_prefix_space", pieces.space_prefix)
        backend, bos_ids = _from_pieces(pieces, added, space_prefix), []
        roles = {"bos_token": "<s>", "eos_token": "</s>"} | roles
        settings = Fields(settings.source, {"add_bos_token": True, **settings.values})
    elif (folder / "tiktoken.model").exists():
        backend, bos_ids = _from_ranks(_ranked_tokens(folder / "tiktoken.model"), added), []
    else:
        raise ModelError(
            f"{folder / 'tokenizer.json'} is missing; put the model's tokenizer beside its weights"
        )

    if not (settings.flag("add_bos_token", bool(bos_ids)) or needs_bos(backend)):
        bos_ids = []
    elif not bos_ids and (bos := backend.token_to_id(roles.get("bos_token", ""))) is not None:
        bos_ids = [bos]
    return Vocabulary(backend, tuple(bos_ids), roles, space_prefix)


def _roles(settings: Fields) -> dict[str, str]:
    """Return the spelling of each special token. A file gives it as a string, or inside an object."""
    return {
        role: settings.text(role)
        if type(settings.get(role)) is str
        else settings.section(role).text("content")
        for role in ROLES
        if role in settings
    }


def _added_tokens(settings: Fields) -> Table:
    listed = settings.section("added_tokens_decoder")
    added: Table = {}
    for key in listed.values:
        if not key.isdecimal() or len(key) > 8 or int(key) > MAX_ID:
            raise settings.invalid("added_tokens_decoder", "keyed by token ids")
        token = listed.section(key)
        added[int(key)] = (
            token.text("content"),
            Kind.CONTROL if token.flag("special", False) else Kind.USER_DEFINED,
        )
    return added


def read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    if not path.exists():
        raise ModelError(f"{path} is missing; put the model's tokenizer beside its weights")
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"{path} is not a valid tokenizer ({error}); {REDOWNLOAD}") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _from_json(path: Path, added: Table) -> tokenizers.Tokenizer:
    backend = read_tokenizer(path)
    if not backend.decoder or not any(
        backend.decoder.decode(["a", f"{space}a"]) == "a a" for space in f"Ġ{SPACE}"
    ):
        raise ModelError(f"{path} is neither byte-level BPE nor SentencePiece; use the model's own tokenizer")
    for index, (spelling, kind) in sorted(added.items()):  # Some are listed only in tokenizer_config.json.
        if backend.token_to_id(spelling) is None and index == backend.get_vocab_size():
            backend.add_tokens(
                [tokenizers.AddedToken(spelling, normalized=False, special=kind == Kind.CONTROL)]
            )
    return backend


def _from_merges(folder: Path, settings: Fields, added: Table, controls: set[str]) -> tokenizers.Tokenizer:
    ids = read_json(folder / "vocab.json")
    table: Table = {
        ids.integer(token, low=0, high=MAX_ID): (token, Kind.CONTROL if token in controls else Kind.NORMAL)
        for token in ids.values
    }
    family = CLASS_PRE_TOKENIZERS.get(settings.text("tokenizer_class", "").removesuffix("Fast"), "gpt-2")
    merges = read_text(folder / "merges.txt").split("\n")
    return bpe.byte_level(*_columns(table | added), merges, PRE_TOKENIZERS[family])


def _from_pieces(pieces: Pieces, added: Table, space_prefix: bool) -> tokenizers.Tokenizer:
    tokens, kinds = _columns(dict(enumerate(zip(pieces.tokens, pieces.kinds, strict=True))) | added)
    scores = pieces.scores + [0.0] * (len(tokens) - len(pieces.scores))
    return bpe.sentencepiece(tokens, kinds, scores, space_prefix=space_prefix)


def _from_ranks(tokens: list[str], added: Table) -> tokenizers.Tokenizer:
    """Build BPE from tiktoken's ranks. The file names no pre-tokenizer, but only Kimi has such a file."""
    table: Table = {rank: (token, Kind.NORMAL) for rank, token in enumerate(tokens)}
    return bpe.byte_level(*_columns(table | added), bpe.merges_by_rank(tokens), PRE_TOKENIZERS["kimi-k2"])


def _columns(table: Table) -> tuple[list[str], list[int]]:
    rows = [table.get(index, ("", Kind.UNUSED)) for index in range(max(table, default=0) + 1)]
    return [token for token, _ in rows], [kind for _, kind in rows]


def _ranked_tokens(path: Path) -> list[str]:
    """Return the tokens of a tiktoken.model in order of rank, spelled as byte-level BPE spells them.

    Each line of the file has a token's bytes in base64 and its rank, which is its id.
    """
    words = read_text(path).split()
    try:
        ranked = {
            int(rank): base64.b64decode(token, validate=True).decode("latin-1").translate(_SPELLINGS)
            for token, rank in zip(words[0::2], words[1::2], strict=True)
        }
        tokens = [ranked[rank] for rank in range(len(ranked))]
    except (ValueError, KeyError):
        tokens = []
    if not BYTE_OF.keys() <= set(tokens):
        raise ModelError(f"{path} is not a whole tiktoken vocabulary; {REDOWNLOAD}")
    return tokens
