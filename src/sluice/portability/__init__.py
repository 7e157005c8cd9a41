"""The calls that differ between operating systems. The native code has its own in `system` and `handle`."""
