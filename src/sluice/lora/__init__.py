"""LoRA adapters: their files, how they fit a model, and the ops that apply them to its matmuls."""
