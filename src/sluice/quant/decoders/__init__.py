"""The reference decoders, from uint8 blocks `[n, block_bytes]` to float32 `[n, block_size]`."""
