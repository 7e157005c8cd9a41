"""Whether a model runs on the card or the CPU."""

import torch

from sluice.errors import DeviceError, InputError


def choose_device(device: str | None) -> str:
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    name = str(device).strip().lower()
    if name not in ("cpu", "cuda"):
        raise InputError(f"device is {device!r}; use cpu or cuda (CUDA_VISIBLE_DEVICES picks the card)")
    if name == "cuda" and not torch.cuda.is_available():
        cause = "no usable NVIDIA card was found" if torch.version.cuda else "this PyTorch is a CPU build"
        raise DeviceError(
            f"device is cuda, but {cause}; use --device cpu, or install a driver and CUDA PyTorch"
        )
    return name
