"""The tensors of each architecture's GGUF file, and the type that each is stored in."""

from collections.abc import Callable, Iterator

from gguf import GGMLQuantizationType as Type
from model_shapes import Shape

from sluice.kernels.shapes import DeltaShape

MIX = "Q4_K_M"
# What llama-quantize uses for rows that are no multiple of a K block's 256 weights.
NARROW_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
UNQUANTIZED = ("ffn_gate_inp.weight", "ssm_conv1d.weight")  # besides every vector

Dimensions = tuple[int, ...]
Tensors = Iterator[tuple[str, Dimensions]]


def attention(shape: Shape, *, head_norms: bool = False, gated: bool = False) -> Tensors:
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    yield "attn_q.weight", (2 * queries if gated else queries, shape.hidden)
    yield "attn_k.weight", (keys, shape.hidden)
    yield "attn_v.weight", (keys, shape.hidden)
    yield "attn_output.weight", (shape.hidden, queries)
    if head_norms:
        yield "attn_q_norm.weight", (shape.head_size,)
        yield "attn_k_norm.weight", (shape.head_size,)


def delta_net(delta: DeltaShape, hidden: int) -> Tensors:
    yield "attn_qkv.weight", (delta.channels, hidden)
    yield "attn_gate.weight", (delta.values, hidden)
    yield "ssm_conv1d.weight", (delta.channels, delta.taps)
    yield "ssm_dt.bias", (delta.value_heads,)
    yield "ssm_a", (delta.value_heads,)
    yield "ssm_beta.weight", (delta.value_heads, hidden)
    yield "ssm_alpha.weight", (delta.value_heads, hidden)
    yield "ssm_norm.weight", (delta.value_size,)
    yield "ssm_out.weight", (hidden, delta.values)


def feed_forward(shape: Shape) -> Tensors:
    def swiglu(suffix: str, width: int, *count: int) -> Tensors:
        yield f"ffn_gate{suffix}.weight", (*count, width, shape.hidden)
        yield f"ffn_up{suffix}.weight", (*count, width, shape.hidden)
        yield f"ffn_down{suffix}.weight", (*count, shape.hidden, width)

    if shape.experts is None:
        yield from swiglu("", shape.feed_forward)
        return
    yield "ffn_gate_inp.weight", (shape.experts.count, shape.hidden)
    yield from swiglu("_exps", shape.experts.width, shape.experts.count)
    if shape.experts.shared_width:
        yield "ffn_gate_inp_shexp.weight", (shape.hidden,)
        yield from swiglu("_shexp", shape.experts.shared_width)


def llama_layer(shape: Shape, index: int) -> Tensors:
    yield "attn_norm.weight", (shape.hidden,)
    yield from attention(shape, head_norms=shape.architecture == "qwen3")
    yield "ffn_norm.weight", (shape.hidden,)
    yield from feed_forward(shape)


def qwen35_layer(shape: Shape, index: int) -> Tensors:
    yield "attn_norm.weight", (shape.hidden,)
    if shape.delta and (index + 1) % shape.attention_interval:
        yield from delta_net(shape.delta, shape.hidden)
    else:
        yield from attention(shape, head_norms=True, gated=True)
    yield "post_attention_norm.weight", (shape.hidden,)
    yield from feed_forward(shape)


LAYERS: dict[str, Callable[[Shape, int], Tensors]] = {
    **dict.fromkeys(("llama", "qwen3", "granitemoe"), llama_layer),
    **dict.fromkeys(("qwen35", "qwen35moe"), qwen35_layer),
}


def tensors(shape: Shape, quant: str) -> Iterator[tuple[str, Dimensions, Type]]:
    """Every tensor of the file, in order."""

    def entry(name: str, dimensions: Dimensions, mixed: Type = Type.Q4_K) -> tuple[str, Dimensions, Type]:
        if len(dimensions) == 1 or name.endswith(UNQUANTIZED):
            return name, dimensions, Type.F32
        kind = mixed if quant == MIX else Type[quant]
        return name, dimensions, NARROW_ROWS.get(kind, kind) if dimensions[-1] % 256 else kind

    yield entry("token_embd.weight", (shape.vocabulary, shape.hidden), Type.Q6_K if shape.tied else Type.Q4_K)
    yield entry("output_norm.weight", (shape.hidden,))
    if not shape.tied:
        yield entry("output.weight", (shape.vocabulary, shape.hidden), Type.Q6_K)
    for index in range(shape.layers):
        for name, dimensions in LAYERS[shape.architecture](shape, index):
            yield entry(f"blk.{index}.{name}", dimensions, _mixed_type(name, index, shape.layers))


def _mixed_type(name: str, index: int, layers: int) -> Type:
    """Q4_K_M widens some matrices in the first and last eighth of the layers, and in every third between."""
    eighth = layers // 8
    widened = not eighth <= index < 7 * layers // 8 or (index - eighth) % 3 == 2
    if widened and name.startswith(("attn_v", "ffn_down")):
        return Type.Q6_K
    return Type.Q5_K if name.startswith("attn_qkv") else Type.Q4_K
