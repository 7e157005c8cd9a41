"""Turns images into the embeddings that a multimodal model reads."""

from sluice.vision.encoder import Features, Picture, Vision, open_vision, why_blind

__all__ = ["Features", "Picture", "Vision", "open_vision", "why_blind"]
