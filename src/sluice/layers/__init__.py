"""The parts that models are built from. Each is a few ops on the residual stream."""
