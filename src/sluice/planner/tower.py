"""Finds room for a vision tower in what a plan leaves, so that it costs a model nothing until it is used."""

from dataclasses import dataclass

import torch

from sluice.planner.plan import MemoryPlan
from sluice.specs.blocks import Attention
from sluice.specs.config import ModelConfig
from sluice.util.units import MIB
from sluice.vision import Vision

HOST = torch.device("cpu")
FEATURE_BYTES = 128 * MIB  # the RAM for the features of recent images


@dataclass(frozen=True)
class TowerPlan:
    device: torch.device
    size: int  # the bytes of its weights and of its work on the largest image, in that device's memory
    resident: bool  # If the budget has no room for it, it is loaded anew whenever images come.


def place_tower(vision: Vision, plan: MemoryPlan) -> TowerPlan:
    """Put the tower on the model's device if it fits there, and otherwise in RAM."""
    if plan.device == "cuda":
        card = torch.device("cuda")
        if (size := _size(vision, card)) <= plan.budget - plan.total:
            return TowerPlan(card, size, True)
    return on_host(vision, plan)


def on_host(vision: Vision, plan: MemoryPlan) -> TowerPlan:
    size = _size(vision, HOST) + FEATURE_BYTES
    spare = plan.host_budget - sum(plan.host_parts.values()) if plan.host_budget else plan.budget - plan.total
    return TowerPlan(HOST, size, size <= spare)


def image_refusal(vision: Vision, config: ModelConfig, plan: MemoryPlan) -> str | None:
    """Say why steps under this plan could not read the tower's images exactly, if that is so."""
    blocks = config.blocks(Attention)
    if vision.mrope and any(
        each.window or each.rope != blocks[0].rope or each.rope.query_gain for each in blocks
    ):
        return f"{plan.model} has M-RoPE together with sliding windows or several RoPEs; leave the images out"
    if min(vision.max_span, plan.context) > plan.chunk_tokens:
        return (
            f"an image of {plan.model} needs a prompt chunk of {vision.max_span} tokens, and there is room "
            f"for {plan.chunk_tokens} with a context of {plan.context}; lower --context"
        )
    return None


def _size(vision: Vision, device: torch.device) -> int:
    return vision.weight_bytes(device) + vision.working_bytes(device)
