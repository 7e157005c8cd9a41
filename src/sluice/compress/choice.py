"""Opens the scorer, which is the model that `--compress` names."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from sluice.catalog.roles import MisplacedDraftError
from sluice.checkpoint import Checkpoint, meta_checkpoint, open_checkpoint
from sluice.errors import ModelError
from sluice.specs.blocks import Attending

NEEDED = "--compress needs a small, whole language model with attention, such as Qwen/Qwen3-0.6B"


@contextmanager
def opened_scorer(model: str | None, quant: str | None, *, meta: bool = False) -> Iterator[Checkpoint | None]:
    """With `meta`, which is for planning, open a meta checkpoint, which needs no weights."""
    if model is None:
        yield None
        return
    try:
        checkpoint = (meta_checkpoint if meta else open_checkpoint)(model, quant=quant)
    except MisplacedDraftError as error:
        raise ModelError(f"{model} is {error.kind}, which cannot read a prompt by itself; {NEEDED}") from None
    with closing(checkpoint):
        checkpoint.refuse_adapters("--compress")
        if not checkpoint.config.first(Attending):
            raise ModelError(f"{model} is a recurrent model with no attention layer; {NEEDED}")
        yield checkpoint
