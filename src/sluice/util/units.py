"""Binary units of memory, in bytes."""

MIB = 1 << 20
GIB = 1 << 30


def readable_size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / MIB:,.0f} MiB"
