"""Long steps' products on tensor cores that take FP8 or FP4 operands, for weights that are already so."""
