#!/usr/bin/env python3
"""Write a GGUF file with a published model's dimensions and seeded random weights.

Sluice and llama.cpp both load it, so they can be timed on the same bytes with nothing to download. Its
text is noise. A new model is an entry in model_shapes.py, a new architecture an entry in
model_tensors.py, and a new weight format an entry in random_weights.py.
"""

import argparse
import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from model_shapes import SHAPES, Shape
from model_tensors import MIX, tensors
from random_weights import TYPES, random_tensor

from sluice.checkpoint.files import ModelFile
from sluice.checkpoint.gguf_header import read_header
from sluice.errors import InputError

QUANTS = (MIX, *(kind.name for kind in TYPES))
MAX_THREADS = 8  # each holds a whole tensor
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.experts.width if shape.experts else shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(shape.norm_epsilon)
    writer.add_rope_freq_base(shape.rope_base)
    writer.add_rope_dimension_count(2 * sum(shape.rope_sections) or shape.head_size)
    if shape.rope_sections:
        writer.add_rope_dimension_sections(shape.rope_sections)
    if experts := shape.experts:
        writer.add_expert_count(experts.count)
        writer.add_expert_used_count(experts.used)
        writer.add_expert_feed_forward_length(experts.width)
        if experts.shared_width:
            writer.add_expert_shared_feed_forward_length(experts.shared_width)
    if delta := shape.delta:
        writer.add_full_attention_interval(shape.attention_interval)
        writer.add_ssm_conv_kernel(delta.taps)
        writer.add_ssm_state_size(delta.key_size)
        writer.add_ssm_group_count(delta.key_heads)
        writer.add_ssm_time_step_rank(delta.value_heads)
        writer.add_ssm_inner_size(delta.values)
    if scales := shape.scales:
        writer.add_embedding_scale(scales.embedding)
        writer.add_attention_scale(scales.attention)
        writer.add_residual_scale(scales.residual)
        writer.add_logit_scale(scales.logits)


@dataclass(frozen=True)
class Words:
    """Byte-level BPE. `splitting` is GGUF's name for the way text is cut before merging."""

    tokens: list[str]
    merges: list[str]
    splitting: str


def byte_words() -> Words:
    """The 256 bytes and one merge."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, printable), *map(chr, range(256, 512 - len(printable)))]
    return Words([*alphabet, "Ġw"], ["Ġ w"], "qwen2")


def borrowed_words(path: Path) -> Words:
    """Those of another GGUF file, without its control tokens."""
    with closing(ModelFile(path)) as file:
        stated = read_header(file).metadata.under("tokenizer.ggml")
    stated.only("model", "gpt2")
    kinds = zip(stated.array("tokens", str), stated.array("token_type", int), strict=False)
    tokens = [token for token, kind in kinds if kind == gguf.TokenType.NORMAL and token not in CONTROL]
    return Words(tokens, stated.array("merges", str), stated.text("pre"))


def add_vocabulary(writer: gguf.GGUFWriter, size: int, base: Words) -> None:
    """`base`, then as many filler words as there is room for, then ChatML's control tokens."""
    room = size - len(CONTROL)
    if len(base.tokens) > room:
        raise InputError(f"{len(base.tokens):,} tokens do not fit the shape's {room:,}; borrow fewer")
    words = list(dict.fromkeys([*base.tokens, *(f"Ġw{index}" for index in range(room))]))[:room]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(base.splitting)
    writer.add_token_list(words + CONTROL)
    writer.add_token_types([gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL] * len(CONTROL))
    writer.add_token_merges(base.merges)
    writer.add_bos_token_id(size - 3)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


def contents(shape: Shape, quant: str, seed: int) -> Iterator[np.ndarray]:
    """Each tensor's data, drawn a few ahead. Each has its own generator, so threads change no byte."""
    threads = min(MAX_THREADS, os.cpu_count() or 1)
    ahead: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for index, tensor in enumerate(tensors(shape, quant)):
            rng = np.random.Generator(np.random.SFC64([seed, index]))
            ahead.append(pool.submit(random_tensor, rng, *tensor))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def write_model(
    shape: Shape, path: Path, *, quant: str = MIX, seed: int = 0, words: Words | None = None
) -> None:
    """Write one tensor at a time. `path` appears only when the file is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.part")
    writer = gguf.GGUFWriter(unfinished, shape.architecture)
    try:
        writer.add_name(f"{path.stem} (random weights)")
        add_settings(writer, shape)
        add_vocabulary(writer, shape.vocabulary, words or byte_words())
        for name, dimensions, kind in tensors(shape, quant):
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = math.prod(dimensions) // block_size * block_bytes
            writer.add_tensor_info(name, dimensions, np.dtype(np.float32), size, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for data in contents(shape, quant, seed):
            writer.write_tensor_data(data)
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
