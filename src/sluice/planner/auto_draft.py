"""Chooses the draft for --draft auto, among those that are on this machine, by comparing memory plans."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sluice.catalog import ollama
from sluice.catalog.drafts import stored_drafts
from sluice.catalog.names import local_path
from sluice.checkpoint import Checkpoint
from sluice.checkpoint.drafts.trained import trained_draft
from sluice.components import draft_quant
from sluice.errors import CapacityError, ModelError
from sluice.planner.plan import MemoryPlan
from sluice.settings import Settings
from sluice.speculate.choice import AUTO, FILE, LOOKUP, MTP, Draft, DraftChoice, opened_draft
from sluice.text import load_text
from sluice.util.progress import progress

UNLOADABLE = "--draft auto leaves out a draft that cannot be loaded"

Plan = Callable[[Draft | None], MemoryPlan]


@contextmanager
def settled_draft(
    named: Draft | None, target: Checkpoint, settings: Settings, plan: Plan, *, meta: bool = False
) -> Iterator[Draft | None]:
    """Replace auto by the first draft that opens and costs no more than lookup. Any other draft stays."""
    if named is None or named.choice.kind != AUTO:
        yield named
        return
    lookup = Draft(DraftChoice(LOOKUP, lookup=True), None)
    try:
        least = plan(lookup)
    except CapacityError:
        plan(None)  # This refuses a model that does not fit at all.
        _note(f"{target.name} runs without a draft, as there is no memory even for lookup")
        yield None
        return
    with ExitStack() as kept:
        for choice in _candidates(target):
            with ExitStack() as trial:
                try:
                    draft = trial.enter_context(
                        opened_draft(choice, target, draft_quant(settings), meta=meta)
                    )
                    if draft and draft.is_model and not target.is_meta:
                        draft.check_vocabulary(target, load_text(target)[0])
                    cost = _cost(plan(draft), least)
                    if draft and draft.checkpoint and choice.kind == FILE and not (cost or meta):
                        _encode(draft.checkpoint)
                except (ModelError, CapacityError) as error:
                    _note(f"{UNLOADABLE}: {error}")
                    continue
                if not cost:
                    kept.push(trial.pop_all())
                    break
            name = choice.path or choice.kind
            _note(f"--draft auto leaves out {name}, which would {cost}; --draft {name} asks for it anyway")
        else:
            draft = lookup
        yield draft


def _candidates(target: Checkpoint) -> Iterator[DraftChoice]:
    try:
        has_head = bool(target.mtp_weights())
    except ModelError:  # Opening the head reports this.
        has_head = True
    if has_head:
        yield DraftChoice(MTP, lookup=True)
    yield from (DraftChoice(FILE, str(path), lookup=True) for path in _files(target))


def _files(target: Checkpoint) -> Iterator[Path]:
    if not target.paths:  # It is only a config, or a header on the hub.
        return
    first = next((path for path in target.paths if path.suffix.lower() == ".gguf"), target.paths[0])
    yield from stored_drafts(first)
    try:
        if first.parent.name == "blobs" and ollama.is_manifest(manifest := local_path(target.name)):
            yield from ollama.draft_blobs(manifest)[:1]
        if folder := trained_draft(target):
            yield folder
    except ModelError as error:
        _note(f"{UNLOADABLE}: {error}")


def _encode(draft: Checkpoint) -> None:
    """Only quantizing shows that a value is damaged. The cache then has the matrices for the load."""
    computed = [weight for weight in draft.weights.values() if not weight.locate]
    with progress(f"Preparing {draft.name}", sum(weight.nbytes for weight in computed)) as advance:
        for weight in computed:
            weight.read(0, 1)
            advance(weight.nbytes)


def _cost(plan: MemoryPlan, least: MemoryPlan) -> str | None:
    """Say what `plan` gives up for its draft's weights, if anything."""
    if plan.context < least.context:
        return f"shorten the context from {least.context:,} tokens to {plan.context:,}"
    if min(plan.cache_tokens, plan.context) < min(least.cache_tokens, least.context):
        return "move part of the context to RAM"
    weights, usual = plan.dense + plan.experts, least.dense + least.experts
    if weights.vram < usual.vram or weights.disk > usual.disk:
        return "move some of the model's weights to slower memory"
    return None


def _note(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
