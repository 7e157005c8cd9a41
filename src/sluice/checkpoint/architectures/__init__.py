"""One entry an architecture: its config keys and its tensor names, in both file formats."""

from sluice.checkpoint.architectures import deepseek, granite, llama, qwen, qwen35
from sluice.checkpoint.architectures.entry import Architecture

ARCHITECTURES: tuple[Architecture, ...] = (
    llama.MIXTRAL,
    llama.MISTRAL,
    llama.LLAMA,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen.QWEN3_MOE,
    qwen35.DENSE,
    qwen35.MOE,
    granite.GRANITE_MOE,
    deepseek.DEEPSEEK_V3,
)
