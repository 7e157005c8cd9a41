"""Where routed experts live. A layer only says which ones its tokens chose."""
