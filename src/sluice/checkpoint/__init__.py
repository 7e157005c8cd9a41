"""GGUF files, safetensors folders and hub names, each read as one config and one set of named weights."""

from sluice.checkpoint.mtp import mtp_head
from sluice.checkpoint.opening import open_checkpoint, open_draft, outline_checkpoint
from sluice.checkpoint.record import Checkpoint

__all__ = ["Checkpoint", "mtp_head", "open_checkpoint", "open_draft", "outline_checkpoint"]
