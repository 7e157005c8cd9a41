"""Turns texts into vectors and scores: the inputs of such models, and the layers and steps of encoders."""
