"""Fetches only the header of a GGUF file on the hub, by range requests."""

import struct
from pathlib import Path

from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import GgufHeader, read_header
from sluice.errors import ModelError

FIRST_BYTES = 128 << 10  # enough for a shard that has no vocabulary
MAX_AHEAD_BYTES = 4 << 20
TIMEOUT_S = 30
ONE = struct.pack("<f", 1)


class NoRangesError(ModelError):
    """The hub, which is probably a mirror, sends only whole files."""


def fetch_header(repo: str, name: str, revision: str) -> GgufHeader:
    file = _HubFile(repo, name, revision)
    header = read_header(file)
    file.has_header = True
    return header


class _HubFile(ModelFile):
    """Opening a GGUF also reads a few factors, such as the scales of matrices, on which no plan depends.

    Fetching them would take a request for each matrix, so they read as ones. Once the file is closed, which
    is as soon as its checkpoint has opened, any read is an error.
    """

    def __init__(self, repo: str, name: str, revision: str) -> None:
        from huggingface_hub import hf_hub_url

        self.path = Path(repo, name)
        self.has_header = self._closed = False
        self._url = hf_hub_url(repo, name, revision=revision)
        self._start = bytearray()
        self._fetch(FIRST_BYTES)
        self.absolute_path, self.modified_ns, self.device = self.path, 0, 0

    def close(self) -> None:
        self._closed = True

    def read_into(self, offset: int, out: memoryview) -> None:
        end, fetched = offset + len(out), len(self._start)
        if self._closed:
            raise ModelError(
                f"only the header of {self.path} was fetched; load the model to read its weights"
            )
        if self.has_header:
            out[:] = (ONE * len(out))[: len(out)]
            return
        if end > fetched:
            self._fetch(max(end, fetched + min(3 * fetched, MAX_AHEAD_BYTES)))
        out[:] = self._start[offset:end]

    def truncated(self, needed: int) -> ModelError:
        return ModelError(
            f"{self.path} is truncated on the hub: it has {self.size:,} bytes and needs at least {needed:,}; "
            "choose another of the repository's files"
        )

    def _fetch(self, end: int) -> None:
        """Extend the fetched bytes to `end`, or to the end of the file."""
        from huggingface_hub import get_session, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers

        start = len(self._start)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", self._url, headers=headers, timeout=TIMEOUT_S) as response:
            hf_raise_for_status(response)
            span, _, size = response.headers.get("Content-Range", "").partition("/")
            # A server that ignores the range would send the whole model.
            if not size.isdecimal() or span != f"bytes {start}-{min(end, int(size)) - 1}":
                raise NoRangesError(
                    f"the hub does not send parts of {self.path}, so its header cannot be read alone; "
                    "download the file with `sluice pull`, and plan again"
                )
            self._start += response.read()
        self.size = int(size)
        if len(self._start) != min(end, self.size):
            raise ConnectionError("the answer to a range request had the wrong length")
