"""The device memory that a scorer works in: one allocation, whose size is known beforehand."""

import torch
from torch import Tensor

from sluice.compress import relevance
from sluice.compress.blocks import BLOCK_TOKENS, choosing_bytes
from sluice.compress.carving import Carver, carved_bytes
from sluice.compress.chunks import KINDS, table_words
from sluice.compress.comparison import comparing_bytes
from sluice.compress.trunk import Trunk
from sluice.kernels.step import OUTPUT_FIELDS, PAGE_TOKENS
from sluice.rounding import ceil_div, round_up


class Room:
    """A chunk's activations and the choice of its pages share `work` with the comparison after a layer."""

    def __init__(self, survey: Trunk, window: int, rows: int, *, parked: bool) -> None:
        heads, needs, width = survey.heads, survey.needs, survey.config.hidden_size
        self.positions = round_up(window, BLOCK_TOKENS)
        pages, queries = self.positions // PAGE_TOKENS, relevance.MAX_QUERIES
        self.buffer_bytes = {name: rows * size for name, size in needs.activation_bytes.items()}
        chunk_bytes = sum(carved_bytes(size, dtype=torch.uint8) for size in self.buffer_bytes.values())
        chunk_bytes += choosing_bytes(heads, rows, pages)
        self._layout: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
            "bay": (torch.uint8, (survey.bay_bytes * parked,)),
            "stream": (torch.float32, (window, width)),
            "hidden": (torch.float32, (rows, width)),
            "cache": (torch.uint8, (1, pages, *needs.cache_shape.page)),
            "states": (torch.float32, (1, 1, needs.state_floats)),
            "work": (torch.uint8, (max(chunk_bytes, comparing_bytes(heads, self.positions)),)),
            "tables": (torch.int32, (len(KINDS), ceil_div(window, rows), table_words(rows))),
            "table": (torch.int32, (table_words(rows),)),
            "outputs": (torch.int32, (1, OUTPUT_FIELDS)),
            "all pages": (torch.int32, (pages,)),
            "page lists": (torch.int32, (heads.kv_heads, rows // BLOCK_TOKENS, pages)),
            "rules": (torch.float32, (2, self.positions // BLOCK_TOKENS, pages)),
            "means": (torch.float32, (heads.kv_heads, pages, heads.size)),
            "query places": (torch.int64, (queries,)),  # in their chunks
            "query rows": (heads.projected.dtype, (queries, heads.projected.width)),
            "after queries": (torch.bool, (queries, window)),
        }
        self.total_bytes = sum(carved_bytes(*shape, dtype=dtype) for dtype, shape in self._layout.values())

    def allocate(self, device: torch.device) -> dict[str, Tensor]:
        memory = Carver(torch.zeros(self.total_bytes, dtype=torch.uint8, device=device))
        return {name: memory.take(*shape, dtype=dtype) for name, (dtype, shape) in self._layout.items()}
