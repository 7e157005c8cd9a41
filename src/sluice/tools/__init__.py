"""Programs built on the engine: the benchmark and perplexity."""
