"""The sampler's state on the device. A request keeps one slot while it runs."""

from collections.abc import Sequence

import numpy as np
import torch

from sluice.kernels.operands import SamplerState, Setting
from sluice.sampling.options import Sampling


def sampler_bytes(slots: int, vocabulary: int) -> int:
    return slots * (vocabulary * 8 + len(Setting) * 4 + 12)


def allocate_sampler(slots: int, vocabulary: int, device: torch.device) -> SamplerState:
    return SamplerState(
        settings=torch.zeros(slots, len(Setting), device=device),
        seeds=torch.zeros(slots, dtype=torch.int64, device=device),
        bias=torch.empty(slots, vocabulary, device=device),
        counts=torch.empty(slots, vocabulary, dtype=torch.int32, device=device),
        last=torch.zeros(slots, dtype=torch.int32, device=device),
    )


def configure_slot(
    state: SamplerState, slot: int, options: Sampling, prompt: Sequence[int], generated: Sequence[int]
) -> None:
    settings = {
        Setting.TEMPERATURE: options.temperature,
        Setting.TOP_K: options.top_k,
        Setting.TOP_P: options.top_p,
        Setting.MIN_P: options.min_p,
        Setting.REPETITION: options.repetition_penalty,
        Setting.PRESENCE: options.presence_penalty,
        Setting.FREQUENCY: options.frequency_penalty,
        Setting.ADJUSTED: options.adjusts_logits,
    }
    state.settings[slot].copy_(torch.tensor([float(settings[column]) for column in Setting]))
    state.seeds[slot].copy_(torch.tensor((options.seed + 2**63) % 2**64 - 2**63))
    if not options.adjusts_logits:
        return
    vocabulary = state.bias.shape[1]
    bias = np.zeros(vocabulary, np.float32)
    bias[list(options.logit_bias)] = list(options.logit_bias.values())
    counts = 2 * np.bincount(np.array(generated, np.int64), minlength=vocabulary).astype(np.int32)
    counts[list(set(prompt))] += 1
    state.bias[slot].copy_(torch.from_numpy(bias))
    state.counts[slot].copy_(torch.from_numpy(counts))
