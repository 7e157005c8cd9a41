"""The towers that Sluice runs, under llama.cpp's names for their projectors."""

from sluice.vision.tower import Tower
from sluice.vision.towers.gemma4 import Gemma4, Gemma4Unified
from sluice.vision.towers.pixtral import Pixtral
from sluice.vision.towers.qwen import Qwen
from sluice.vision.towers.siglip import Gemma3, SmolVlm

TOWERS: dict[str, type[Tower]] = {
    "idefics3": SmolVlm,
    "qwen3vl_merger": Qwen,
    "gemma3": Gemma3,
    "gemma4v": Gemma4,
    "gemma4uv": Gemma4Unified,
    "pixtral": Pixtral,
}
