#!/usr/bin/env python3
"""Write a GGUF file with a published model's dimensions and seeded random weights.

Sluice and llama.cpp both load it, so they can be timed on the same bytes with nothing to download. Its
text is noise. A new model is an entry in model_shapes.py, a new architecture an entry in `LAYERS`
here, and a new weight format an entry in random_weights.py.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from model_shapes import SHAPES, Shape
from random_weights import TYPES, random_matrix

MIX = "Q4_K_M"
QUANTS = (MIX, *(kind.name for kind in TYPES))
# What llama-quantize uses for rows that are no multiple of a K block's 256 weights.
NARROW_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Dimensions = tuple[int, ...]
Layer = Iterator[tuple[str, Dimensions]]


def llama_layer(shape: Shape) -> Layer:
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    yield "attn_norm", (shape.hidden,)
    yield "attn_q", (queries, shape.hidden)
    yield "attn_k", (keys, shape.hidden)
    yield "attn_v", (keys, shape.hidden)
    yield "attn_output", (shape.hidden, queries)
    yield "ffn_norm", (shape.hidden,)
    yield "ffn_gate", (shape.feed_forward, shape.hidden)
    yield "ffn_up", (shape.feed_forward, shape.hidden)
    yield "ffn_down", (shape.hidden, shape.feed_forward)


def qwen3_layer(shape: Shape) -> Layer:
    yield from llama_layer(shape)
    yield "attn_q_norm", (shape.head_size,)
    yield "attn_k_norm", (shape.head_size,)


LAYERS: dict[str, Callable[[Shape], Layer]] = {"llama": llama_layer, "qwen3": qwen3_layer}


def tensors(shape: Shape, quant: str) -> Iterator[tuple[str, Dimensions, Type]]:
    """Every tensor of the file, in order."""

    def entry(name: str, dimensions: Dimensions, *, wide: bool = False) -> tuple[str, Dimensions, Type]:
        kind = (Type.Q6_K if wide else Type.Q4_K) if quant == MIX else Type[quant]
        if dimensions[-1] % 256:
            kind = NARROW_ROWS.get(kind, kind)
        return f"{name}.weight", dimensions, kind if len(dimensions) > 1 else Type.F32

    yield entry("token_embd", (shape.vocabulary, shape.hidden), wide=shape.tied)
    yield entry("output_norm", (shape.hidden,))
    if not shape.tied:
        yield entry("output", (shape.vocabulary, shape.hidden), wide=True)
    eighth = shape.layers // 8
    for index in range(shape.layers):
        # Q4_K_M widens two matrices in the first and last eighth of the layers, and in every third between.
        widened = not eighth <= index < 7 * shape.layers // 8 or (index - eighth) % 3 == 2
        for name, dimensions in LAYERS[shape.architecture](shape):
            yield entry(f"blk.{index}.{name}", dimensions, wide=widened and name in ("attn_v", "ffn_down"))


def add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(shape.norm_epsilon)
    writer.add_rope_freq_base(shape.rope_base)
    writer.add_rope_dimension_count(shape.head_size)


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Byte-level BPE: the 256 bytes, one merge, filler words, and ChatML's three control tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, printable), *map(chr, range(256, 512 - len(printable)))]
    control = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = [*alphabet, "Ġw"]
    words += [f"Ġw{index}" for index in range(size - len(words) - len(control))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(words + control)
    writer.add_token_types([gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL] * len(control))
    writer.add_token_merges(["Ġ w"])
    writer.add_bos_token_id(size - 3)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


def write_model(shape: Shape, path: Path, *, quant: str = MIX, seed: int = 0) -> None:
    """Write one tensor at a time. `path` appears only when the file is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.part")
    writer = gguf.GGUFWriter(unfinished, shape.architecture)
    try:
        writer.add_name(f"{path.stem} (random weights)")
        add_settings(writer, shape)
        add_vocabulary(writer, shape.vocabulary)
        for name, dimensions, kind in tensors(shape, quant):
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = math.prod(dimensions) // block_size * block_bytes
            writer.add_tensor_info(name, dimensions, np.dtype(np.float32), size, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        rng = np.random.Generator(np.random.SFC64(seed))
        for _, dimensions, kind in tensors(shape, quant):
            if len(dimensions) == 1:
                writer.write_tensor_data(1 + rng.standard_normal(dimensions, dtype=np.float32) / 10)
            else:
                writer.write_tensor_data(random_matrix(rng, dimensions, kind))
        writer.close()
        unfinished.replace(path)
    finally:
        writer.close()
        unfinished.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("output", type=Path)
    parser.add_argument("-q", "--quant", type=str.upper, choices=QUANTS, default=MIX, help=f"default {MIX}")
    parser.add_argument("--layers", type=int, help="this many layers instead of the model's")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    shape = SHAPES[arguments.shape]
    if arguments.layers is not None:
        if arguments.layers < 1:
            parser.error(f"--layers must be 1 or more, not {arguments.layers}")
        shape = replace(shape, layers=arguments.layers)
    write_model(shape, arguments.output, quant=arguments.quant, seed=arguments.seed)
    print(f"{arguments.output}: {arguments.output.stat().st_size / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
