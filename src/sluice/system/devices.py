"""Chooses whether a model runs on the card or on the CPU."""

import os
import warnings

import torch

from sluice.errors import DeviceError, InputError, one_line
from sluice.system import card_support
from sluice.system.processors import detect_gpus

NO_CARD = "no NVIDIA card was found"
HIDDEN_CARDS = "CUDA_VISIBLE_DEVICES hides every card"


def choose_device(device: str | None) -> str:
    """Return "cuda" or "cpu". The default is the card; if one is present but unusable, a warning says why."""
    name = None if device is None else str(device).strip().lower()
    if name not in (None, "cpu", "cuda"):
        raise InputError(f"device is {device!r}; use cpu or cuda (CUDA_VISIBLE_DEVICES picks the card)")
    if name == "cpu":
        return "cpu"
    if (cause := why_no_card()) is None:
        return "cuda"
    if name == "cuda":
        raise DeviceError(f"device is cuda, but {cause}; or else use --device cpu")
    if cause not in (NO_CARD, HIDDEN_CARDS):
        warnings.warn(f"Sluice runs on the CPU, because {cause}", RuntimeWarning, stacklevel=1)
    return "cpu"


def why_no_card() -> str | None:
    """Return why no card can be used, with any remedy, or None if one can."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return HIDDEN_CARDS
    with warnings.catch_warnings(record=True) as complaints:  # PyTorch's warnings take many lines
        warnings.simplefilter("always")
        if card_support.USES_CARDS and torch.cuda.is_available() and not card_support.torch_build().rocm:
            return card_support.obstacle_beyond_torch(
                torch.cuda.get_device_name(), torch.cuda.get_device_capability()
            )
    gpus = detect_gpus()
    if obstacle := card_support.find_obstacle(gpus):
        return obstacle
    if not gpus:
        return NO_CARD
    said = "".join(f" ({one_line(complaint.message)})" for complaint in complaints[:1])
    return f"PyTorch cannot open the {gpus[0].name}{said}; check CUDA_VISIBLE_DEVICES, or restart the machine"
