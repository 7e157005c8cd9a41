"""Parses a hub model's name: OWNER/REPO or the address of one of its pages, with or without :QUANT."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import parse_qs

from sluice.catalog.shards import FILE_SUFFIXES, with_suffix
from sluice.errors import ModelError

MAIN = "main"
OLLAMAS_DEFAULT_TAG = "latest"
ADDRESS = re.compile(r"(https?|hf)://|(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TAGGED = re.compile(r"(?P<name>.*?)(?::(?P<quant>[\w.-]+))?/*", re.ASCII | re.DOTALL)


@dataclass(frozen=True)
class HubName:
    repo: str
    quant: str | None = None  # a label such as Q4_K_M, or a GGUF file's name
    revision: str = MAIN
    folder: str = ""  # the model's folder in the repository, with a final slash, or "" for its root


def parse_hub_name(name: str) -> HubName | None:
    """Return None if `name` does not have the form of a hub name."""
    is_address = ADDRESS.match(name)
    bare, _, query = name.partition("#")[0].partition("?") if is_address else (name, "", "")
    tagged = _TAGGED.fullmatch(bare)
    assert tagged is not None
    quant = None if tagged["quant"] == OLLAMAS_DEFAULT_TAG else tagged["quant"]
    if is_address:
        return _from_address(tagged["name"], quant, parse_qs(query).get("show_file_info", [""])[0])
    if not _REPOSITORY.fullmatch(tagged["name"]) or (not quant and with_suffix([name], *FILE_SUFFIXES)):
        return None
    return HubName(tagged["name"], quant)


def _from_address(address: str, quant: str | None, shown_file: str) -> HubName:
    """A repository's page names a file in its query while it shows that file's header."""
    from huggingface_hub import constants, errors, parse_hf_uri

    try:
        uri = parse_hf_uri(re.sub(r"^(https?://)?www\.", "", address, flags=re.I), constants.ENDPOINT)
    except (errors.HfUriError, ValueError):
        raise _not_a_model(address) from None
    path, revision = PurePosixPath(shown_file or uri.path_in_repo), uri.revision or MAIN
    if uri.type != "model" or any(
        each.is_absolute() or ".." in each.parts for each in (path, PurePosixPath(revision))
    ):
        raise _not_a_model(address)
    if with_suffix([path.name], ".gguf"):
        path, quant = path.parent, path.name
    elif with_suffix([path.name], *FILE_SUFFIXES, ".md"):  # Such a file stands for the model beside it.
        path = path.parent
    return HubName(uri.id, quant, revision, "".join(f"{part}/" for part in path.parts))


def _not_a_model(address: str) -> ModelError:
    return ModelError(
        f"{address!r:.200} is not the address of a model on the Hugging Face hub; name one as OWNER/REPO, or "
        "download the model and give its path"
    )
