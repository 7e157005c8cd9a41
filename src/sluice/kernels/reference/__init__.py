"""Every op in plain PyTorch: the definition that the fast back ends are tested against."""
