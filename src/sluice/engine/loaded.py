"""Everything that exists while one model is loaded, put together in the order the plan requires."""

import os
import threading
from contextlib import ExitStack, closing
from functools import partial

import torch

from sluice.checkpoint import Checkpoint, open_checkpoint
from sluice.engine import tiering
from sluice.engine.loop import Loop
from sluice.engine.memory import HybridMemory, KvMemory
from sluice.engine.plan import make_plan
from sluice.engine.request import Request
from sluice.engine.runner import Runner
from sluice.engine.scheduler import Scheduler
from sluice.engine.settings import Settings, create_backend
from sluice.errors import CapacityError
from sluice.kernels.operands import SamplerState
from sluice.kernels.store.usage import Tiers
from sluice.layers.parameters import Needs, Parameters
from sluice.models import build_model
from sluice.models.decoder import Decoder
from sluice.progress import progress
from sluice.sampling.grammar import GrammarVocabulary
from sluice.sampling.slots import allocate_sampler, configure_slot
from sluice.state.kv import KvCache
from sluice.state.recurrent import RecurrentSlots
from sluice.text import load_text


class LoadedModel:
    """Closing `loop` frees it all."""

    def __init__(self, model: str | os.PathLike[str], settings: Settings) -> None:
        with (
            closing(open_checkpoint(model, quant=settings.quant)) as checkpoint,
            ExitStack() as cleanup,
            torch.inference_mode(False),  # the loop's thread could not write to inference tensors
        ):
            config = checkpoint.config
            backend = self.backend = create_backend(settings)
            cleanup.callback(backend.close)
            plan = self.plan = make_plan(checkpoint, backend, settings)
            self.tokenizer, self.template = load_text(checkpoint)
            self._grammar_vocabulary: GrammarVocabulary | None = None
            self._grammar_lock = threading.Lock()
            self.stated_sampling = dict(checkpoint.sampling)
            try:
                decoder, needs = self._load_weights(checkpoint, settings)
                storage = backend.allocate_cache(needs.cache_layers, plan.cache_pages, *needs.cache_cell)
                states = backend.allocate_states(needs.recurrent_layers, plan.state_slots, needs.state_floats)
                sampler = allocate_sampler(plan.max_batch, config.vocabulary, backend.device)
                runner = Runner(
                    backend, decoder, plan.limits, needs.activation_bytes, storage, states, sampler
                )
                cleanup.callback(runner.close)
                runner.warm_up()
            except (MemoryError, torch.OutOfMemoryError) as error:
                raise CapacityError(
                    f"memory ran out while loading {checkpoint.name}; close other programs or lower --context"
                ) from error

            cache, slots = KvCache(storage), plan.state_slots
            memory = HybridMemory(cache, RecurrentSlots(slots)) if slots else KvMemory(cache)
            scheduler = Scheduler(
                memory, plan.max_batch, plan.chunk_tokens, partial(_admit, sampler), backend.cut_multiple
            )
            self.loop = Loop(
                scheduler,
                runner,
                config.vocabulary,
                overlap=backend.asynchronous,
                on_exit=backend.close,
            )
            cleanup.pop_all()

    def tiers(self) -> Tiers:
        weight_bytes, store = self.plan.dense + self.plan.experts, self.backend.store
        return Tiers(weight_bytes, store.traffic(), store.reader()) if store else Tiers(weight_bytes)

    def grammar_vocabulary(self) -> GrammarVocabulary:
        """Built at first use, which takes about a second for a large vocabulary."""
        tokenizer = self.tokenizer
        with self._grammar_lock:
            if self._grammar_vocabulary is None:
                self._grammar_vocabulary = GrammarVocabulary(
                    list(map(tokenizer.token_bytes, range(self.plan.limits.vocabulary))),
                    tokenizer.control_ids,
                    tokenizer.stop_ids,
                    lambda text: tokenizer.encode(tokenizer.escape(text), special=False),
                )
            return self._grammar_vocabulary

    def _load_weights(self, checkpoint: Checkpoint, settings: Settings) -> tuple[Decoder, Needs]:
        backend, limits, placement, stored = self.backend, self.plan.limits, self.plan.placement, None
        move_cost = tiering.move_cost(placement, settings) if placement else 0.0
        backend.reserve(limits)
        total = limits.weight_bytes + (placement.layout.loaded_bytes if placement else 0)
        with progress(f"Loading {checkpoint.name}", total) as advance:
            if placement:
                store = tiering.open_store(placement, advance, move_cost)
                backend.attach(store, limits)
                stored = tiering.stored_weights(store, placement, settings)
            parameters = Parameters(checkpoint, backend, advance, stored)
            decoder = build_model(parameters, checkpoint.config, limits.context)
        if placement and placement.layout.reads_disk:
            checkpoint.forget_pages()
        return decoder, parameters.needs


def _admit(sampler: SamplerState, request: Request, slot: int) -> None:
    configure_slot(sampler, slot, request.sampling, request.prompt, request.generated)
