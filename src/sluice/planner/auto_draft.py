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
from sluice.errors import ModelError, SluiceError
from sluice.planner.budget import CrowdedError
from sluice.planner.default_context import FLOORS, KEPT_BATCH
from sluice.planner.plan import MemoryPlan
from sluice.settings import Settings
from sluice.speculate.choice import AUTO, FILE, LOOKUP, MTP, Draft, DraftChoice, opened_draft
from sluice.text import load_text
from sluice.util.progress import progress

UNLOADABLE = "--draft auto leaves out a draft that cannot be loaded"

KEPT_CONTEXT = 0.75  # A draft may shorten a default context to this share, but not below a coding agent's.
MOVED_SHARE = 0.02  # Where weights or KV already overflow the device, a draft may move out this much more.

Plan = Callable[[Draft | None], MemoryPlan]


@contextmanager
def settled_draft(
    named: Draft | None,
    target: Checkpoint,
    settings: Settings,
    plan: Plan,
    image_span: int,
    *,
    trial_plan: Plan | None = None,
    meta: bool = False,
) -> Iterator[tuple[Draft | None, MemoryPlan]]:
    """Yield the draft and its plan. Auto becomes the first draft that opens and is worth its memory, if any.

    `trial_plan` is for a draft that nobody has named, to which no other model should have to give way.
    """
    if named is None or named.choice.kind != AUTO:
        yield named, plan(named)
        return
    quant, plain = draft_quant(settings), plan(None)
    for choice in _candidates(target, settings):
        with ExitStack() as opened:
            try:
                draft = opened.enter_context(opened_draft(choice, target, quant, meta=meta))
                if draft and draft.is_model and not target.is_meta:
                    draft.check_vocabulary(target, load_text(target)[0])
                drafted = (trial_plan or plan)(draft)
                cost = _cost(drafted, plain, image_span)
                if draft and draft.checkpoint and choice.kind == FILE and not (cost or meta):
                    _encode(draft.checkpoint)
            except CrowdedError:
                cost = "unload another model"
            except SluiceError as error:
                _note(f"{UNLOADABLE}: {error}")
                continue
            if not cost:
                yield draft, drafted
                return
        name = choice.path or choice.kind
        _note(f"--draft auto leaves out {name}, which would {cost}; --draft {name} asks for it anyway")
    yield None, plain


def _candidates(target: Checkpoint, settings: Settings) -> Iterator[DraftChoice]:
    try:
        has_head = bool(target.mtp_weights())
    except ModelError:  # Opening the head reports this.
        has_head = True
    if has_head:
        yield DraftChoice(MTP, lookup=True)
    yield from (DraftChoice(FILE, str(path), lookup=True) for path in _files(target, settings))
    yield DraftChoice(LOOKUP, lookup=True)


def _files(target: Checkpoint, settings: Settings) -> Iterator[Path]:
    if not target.paths:  # It is only a config, or a header on the hub.
        return
    first = next((path for path in target.paths if path.suffix.lower() == ".gguf"), target.paths[0])
    yield from stored_drafts(first)
    try:
        if first.parent.name == "blobs" and ollama.is_manifest(manifest := local_path(target.name)):
            yield from ollama.draft_blobs(manifest)[:1]
        if folder := trained_draft(target, as_stored=not (settings.quant or settings.sparsity)):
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


def _cost(plan: MemoryPlan, plain: MemoryPlan, image_span: int) -> str | None:
    """Say what `plan` gives up for its draft that is worth more than the draft, if anything."""
    if plan.context < max(min(plain.context, FLOORS[0]), KEPT_CONTEXT * plain.context):
        return f"shorten the context from {plain.context:,} tokens to {plan.context:,}"
    overflow, usual_overflow = (max(0, each.context - each.cache_tokens) for each in (plan, plain))
    if overflow > usual_overflow + MOVED_SHARE * plain.cache_tokens * bool(usual_overflow):
        return "move part of the context to RAM"
    weights, usual = plan.dense + plan.experts, plain.dense + plain.experts
    off_card = weights.ram + weights.disk - usual.ram - usual.disk if plan.device == "cuda" else 0
    if off_card > MOVED_SHARE * usual.vram * bool(plain.placement) or (
        weights.disk - usual.disk > MOVED_SHARE * usual.ram * bool(usual.disk)
    ):
        return "move some of the model's weights to slower memory"
    if plan.chunk_tokens < min(image_span, plan.context) <= plain.chunk_tokens:
        return "leave no room for images"
    if 2 * plan.chunk_tokens < plain.chunk_tokens:
        return f"shorten prompt chunks from {plain.chunk_tokens:,} tokens to {plan.chunk_tokens:,}"
    if 2 * plan.max_batch < min(plain.max_batch, KEPT_BATCH):
        return f"allow {plan.max_batch} answers at once instead of {plain.max_batch}"
    return None


def _note(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
