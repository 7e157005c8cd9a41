"""Shortening long prompts: a small model scores their tokens, and the target reads only the best spans."""
