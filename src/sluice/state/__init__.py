"""What sequences remember between steps: KV pages, and the index of prefixes that can be resumed."""
