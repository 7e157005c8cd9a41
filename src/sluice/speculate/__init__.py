"""Drafters, the ops of a speculative step around the target's own, and the choice of a tree's size."""
