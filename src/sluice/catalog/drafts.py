"""Finds the drafts that were published with a model, among the files of this machine."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from sluice.catalog import companions
from sluice.catalog.hub.tags import label

KINDS = ("mtp", "dflash")  # in the order of preference
USUAL_QUANT = "Q8_0"
_PREFIX = re.compile(rf"({'|'.join(KINDS)})[-_.]", re.IGNORECASE)


def drafts_for(model: str, names: Collection[str]) -> list[str]:
    """List the `mtp-` and `dflash-` files among `names` that belong to that model, with the best first."""

    def rank(file: str) -> tuple[int, bool, bool]:
        quant = label(file).upper()
        return KINDS.index(draft_kind(file)), quant != label(model).upper(), quant != USUAL_QUANT

    return sorted(companions.made_for(model, names, _bare_name), key=rank)


def stored_drafts(model: Path) -> Iterator[Path]:
    return companions.stored_beside(model, drafts_for)


def draft_kind(file: str) -> str:
    prefix = _PREFIX.match(file.rpartition("/")[2])
    return prefix[1].lower() if prefix else ""


def _bare_name(file: str) -> str:
    return file.rpartition("/")[2][len(kind) :] if (kind := draft_kind(file)) else ""
