"""The kernels that add a LoRA adapter's updates to matmuls."""
