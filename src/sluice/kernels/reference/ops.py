"""The model's arithmetic in float32. Only the KV cache is rounded, as on every back end."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from sluice.kernels.cache import Cache
from sluice.kernels.operands import (
    AttentionSpec,
    Experts,
    Matrix,
    MlaSpec,
    Norm,
    Parallel,
    Router,
    Routes,
    Stack,
)
from sluice.kernels.reference import kv_entries
from sluice.kernels.shapes import CLAMP_LIMIT, CLAMP_SLOPE, GEGLU_DIVISOR, Glu
from sluice.kernels.step import MAX_TREE_TOKENS, PADDING, PAGE_TOKENS, StepBuffers

Matmul = Callable[[Tensor, Matrix | Stack, int], Tensor]

SUM_EPSILON = 1e-20


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def rms_norm(x: Tensor | Parallel, norm: Norm, out: Tensor, accumulate: bool, scale: Tensor | None) -> None:
    if isinstance(x, Parallel):
        x = normalize(x.first, x.first_norm) + normalize(x.second, x.second_norm)
    (out.add_ if accumulate else out.copy_)(normalize(x, norm))
    if scale is not None:
        out *= scale


def activate(glu: Glu, gates: Tensor, ups: Tensor) -> Tensor:
    if glu is Glu.GEGLU:
        return gelu(gates, approximate="tanh") * ups / GEGLU_DIVISOR
    if glu is Glu.RELU2:
        return ups.relu().square()
    if glu is Glu.CLAMPED:
        gates = gates.clamp(max=CLAMP_LIMIT)
        return gates * (CLAMP_SLOPE * gates).sigmoid() * (ups.clamp(-CLAMP_LIMIT, CLAMP_LIMIT) + 1)
    return silu(gates) * ups


def embed(table: Matrix, step: StepBuffers, last: Tensor) -> Tensor:
    tokens = step.rows[:, 0]
    tokens = torch.where(tokens < 0, last[(-1 - tokens).clamp(min=0)], tokens)
    return table.format.decode(table.data[tokens])


def stacked(stack: Stack, number: int) -> Tensor:
    return stack.format.decode(stack.data[number * stack.rows : (number + 1) * stack.rows])


def matmul(x: Tensor, weights: Matrix | Stack, number: int = 0) -> Tensor:
    """Multiply by a matrix, or by one matrix of a stack."""
    matrix = stacked(weights, number) if isinstance(weights, Stack) else weights.format.decode(weights.data)
    return x @ matrix.T


def linear(
    x: Tensor, matrices: Sequence[Matrix], norm: Norm | None, bias: Tensor | None, matmul: Matmul = matmul
) -> Tensor:
    x = normalize(x, norm)
    y = torch.cat([matmul(x, matrix, 0) for matrix in matrices], 1)
    return y if bias is None else y + bias


def add_low_rank(
    products: Tensor, reduced: Tensor, ups: Sequence[Matrix], bias: Tensor | None, glu: Glu | None
) -> Tensor:
    y = products + torch.cat(list(map(matmul, reduced.split([up.columns for up in ups], 1), ups)), 1)
    if glu is not None:
        return activate(glu, *y.chunk(2, 1))
    return y if bias is None else y + bias


def gated_linear(
    x: Tensor, gate: Matrix, up: Matrix, norm: Norm | None, matmul: Matmul = matmul, glu: Glu = Glu.SWIGLU
) -> Tensor:
    x = normalize(x, norm)
    return activate(glu, matmul(x, gate, 0), matmul(x, up, 0))


def rotate(heads: Tensor, angles: Tensor, stride: int = 0) -> Tensor:
    """Rotate heads `[tokens, heads, size]` by the cosines and sines in `[tokens, 2, pairs]`."""
    pairs = angles.shape[-1]
    cos, sin = angles[:, None, 0], angles[:, None, 1]
    distance = stride or pairs
    first, between, second, rest = heads.tensor_split([pairs, distance, distance + pairs], -1)
    return torch.cat([first * cos - second * sin, between, second * cos + first * sin, rest], -1)


def window_step(step: StepBuffers, window: int, out: StepBuffers) -> None:
    out.rows.copy_(step.rows)
    out.spans.copy_(step.spans)
    for number, (first_row, count, past, first_page, _, _) in enumerate(step.spans.tolist()):
        if count:
            first_page = out.spans[number, 3] = first_page + window * int(step.pages[first_page - 1])
            places = past + torch.arange(count)
            pages = step.pages[first_page + places // PAGE_TOKENS]
            out.rows[first_row : first_row + count, 2] = pages * PAGE_TOKENS + places % PAGE_TOKENS


def visible_keys(rows: Tensor, past: int, window: int, causal: bool = True) -> Tensor:
    """Return which keys each of one span's rows sees, as boolean `[tokens, past + tokens]`."""
    count = len(rows)
    keys = torch.arange(past + count, device=rows.device)
    visible = keys <= past + keys[:count, None].clamp(min=0 if causal else count)
    bits = keys[: min(count, MAX_TREE_TOKENS)]
    visible[:, past : past + len(bits)] &= (rows[:, 4 + bits // 32] >> bits % 32) & 1 == 0
    if window:
        visible &= keys > rows[:, 1:2] - window
    return visible


def store_heads(keys: Tensor, values: Tensor, spec: AttentionSpec, cache: Cache, rows: Tensor) -> None:
    keys = rotate(normalize(keys, spec.key_norm), spec.rotary[rows[:, 1]], spec.rotary_stride)
    fresh = kv_entries.spread(keys, cache.shape), normalize(values, spec.value_norm)
    kv_entries.store(cache, rows[:, 2], torch.stack(fresh, 1))


def attention(qkv: Tensor, spec: AttentionSpec, cache: Cache, step: StepBuffers, out: Tensor) -> None:
    for first_row, count, past, first_page, _, _ in step.spans.tolist():
        if count == 0:
            continue
        here = slice(first_row, first_row + count)
        rows = step.rows[here]
        heads = qkv[here].view(count, -1, spec.head_size)
        own = 0 if spec.shares_kv else spec.kv_heads
        queries, keys, values, gates = heads.split([spec.heads, own, own, spec.heads * spec.gated], 1)
        angles = spec.rotary_of_queries[rows[:, 1]]
        queries = rotate(normalize(queries, spec.query_norm), angles, spec.rotary_stride)
        queries = kv_entries.spread(queries, cache.shape)
        if own:
            store_heads(keys, values, spec, cache, rows)

        cached = kv_entries.load(cache, step.pages[first_page:], past + count)
        for head in range(1, spec.kv_heads if step.head_stride else 0):
            pages = step.pages[first_page + head * step.head_stride :]
            cached[:, :, head] = kv_entries.load(cache, pages, past + count)[:, :, head]
        keys, values = cached.repeat_interleave(spec.heads // spec.kv_heads, 2).unbind(1)
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * spec.scale
        scores.masked_fill_(~visible_keys(rows, past, spec.window, spec.causal), -torch.inf)
        if spec.sinks is not None:
            scores = torch.cat([scores, spec.sinks[:, None, None].expand(-1, count, 1)], -1)
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(values)], values)
        out[here] = (attended * gates.sigmoid() if spec.gated else attended).flatten(1)


def rotate_neighbours(heads: Tensor, angles: Tensor) -> Tensor:
    """Rotate adjacent pairs of `[tokens, heads, 2 * pairs]` by the angles in `[tokens, 2, pairs]`."""
    cos, sin = angles[:, None, 0], angles[:, None, 1]
    first, second = heads[..., 0::2], heads[..., 1::2]
    return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2)


def mla_attention(
    queries: Tensor,
    latents: Tensor,
    spec: MlaSpec,
    cache: Cache,
    step: StepBuffers,
    out: Tensor,
    matmul: Matmul,
) -> None:
    """Each head's queries go into the latent space, and what they attend to comes back out."""
    shape, heads = spec.shape, range(spec.shape.heads)
    nope, rotary = queries.view(len(queries), shape.heads, -1).tensor_split([shape.nope_size], 2)
    absorbed = torch.stack([matmul(nope[:, head], spec.keys, head) for head in heads], 1)
    attended = torch.zeros_like(absorbed)
    for first_row, count, past, first_page, _, _ in step.spans.tolist():
        if count == 0:
            continue
        here = slice(first_row, first_row + count)
        rows = step.rows[here]
        angles = spec.rotary[rows[:, 1]]
        latent, turned = latents[here].split([shape.rank, shape.rotary_size], 1)
        fresh = torch.cat([normalize(latent, spec.norm), rotate_neighbours(turned[:, None], angles)[:, 0]], 1)
        kv_entries.store(cache, rows[:, 2], fresh[:, None, None])

        cached = kv_entries.load(cache, step.pages[first_page:], past + count)[:, 0, 0]
        whole = torch.cat([absorbed[here], rotate_neighbours(rotary[here], angles)], 2)
        scores = torch.einsum("qhd,kd->hqk", whole, cached) * spec.scale
        weights = scores.masked_fill_(~visible_keys(rows, past, 0), -torch.inf).softmax(-1)
        attended[here] = torch.einsum("hqk,kr->qhr", weights, cached[:, : shape.rank])
    out.copy_(torch.cat([matmul(attended[:, head], spec.values, head) for head in heads], 1))


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=1, descending=True, stable=True).indices[:, :count]


def route(x: Tensor, router: Router, step: StepBuffers, routes: Routes, matmul: Matmul) -> None:
    shape = router.shape
    routes.inputs.copy_(normalize(x, router.expert_norm or router.norm))
    logits = linear(x, router.matrices, router.norm, router.logit_bias, matmul)
    logits, gate = logits.tensor_split([shape.count], 1)
    scores = logits
    if shape.weighted:
        scores = logits.sigmoid() if shape.sigmoid else logits.softmax(1)
    ranking = scores if router.bias is None else scores + router.bias
    if shape.used_groups < shape.groups:
        grouped = ranking.view(len(x), shape.groups, -1)
        kept = _best(grouped.topk(2).values.sum(-1), shape.used_groups)
        closed = x.new_ones(len(x), shape.groups, dtype=torch.bool).scatter_(1, kept, False)
        ranking = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
    choices = _best(ranking, shape.used)
    weights = scores.gather(1, choices)
    if shape.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + SUM_EPSILON)
    routes.choices.copy_(choices.masked_fill(step.rows[:, 3:4] == PADDING, PADDING))
    routes.weights[:, :-1] = weights * shape.scale if shape.weighted else shape.scale
    if router.expert_scales is not None:
        routes.weights[:, :-1] *= router.expert_scales[choices]
    routes.weights[:, -1:] = gate.sigmoid() if gate.numel() else 1


def add_experts(
    routes: Routes, routed: Experts, shared: Experts | None, out: Tensor, matmul: Matmul = matmul
) -> None:
    def expert(x: Tensor, stacks: Experts, number: int) -> Tensor:
        gates = matmul(x, stacks.gate, number)
        ups = gates if routed.glu is Glu.RELU2 else matmul(x, stacks.up, number)
        if biases := stacks.biases:
            gates, ups = gates + biases.gate[number], ups + biases.up[number]
        result = matmul(activate(routed.glu, gates, ups), stacks.down, number)
        return result + biases.down[number] if biases else result

    for number in routes.choices[routes.choices != PADDING].unique().tolist():
        rows, ranks = torch.where(routes.choices == number)
        out[rows] += expert(routes.inputs[rows], routed, number) * routes.weights[rows, ranks, None]
    if shared is not None:
        out += expert(routes.inputs, shared, 0) * routes.weights[:, -1:]
