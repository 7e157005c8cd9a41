"""Writing a model in another format."""

from sluice.tools.convert.destination import Destination
from sluice.tools.convert.stream import write_stream

__all__ = ["Destination", "write_stream"]
