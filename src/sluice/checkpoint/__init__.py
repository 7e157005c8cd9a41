"""GGUF files, safetensors folders and hub names, each read as one config and one set of named weights."""

from sluice.checkpoint.opening import open_checkpoint, outline_checkpoint
from sluice.checkpoint.record import Checkpoint

__all__ = ["Checkpoint", "open_checkpoint", "outline_checkpoint"]
