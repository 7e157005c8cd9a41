"""A tower that keeps an image's proportions, and makes one embedding of each square of patches."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from sluice.vision.tower import Layout, Tower

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_MERGE = 8
MAX_ROWS = 4096  # Attention's cost grows with the square of this, so larger images are scaled down.


class Gridded(Tower):
    @property
    def unit(self) -> int:
        """The side of a square, in pixels."""
        return self.patch * self.merge

    @abstractmethod
    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the rows and columns of squares."""

    @abstractmethod
    def text(self, rows: int, columns: int) -> str: ...

    def layout(self, width: int, height: int) -> Layout:
        rows, columns = self.grid(width, height)
        return Layout((rows, columns), rows * columns, self.text(rows, columns))

    def views(self, image: "Image") -> list["Image"]:
        rows, columns = self.grid(*image.size)
        return [self._resized(image, columns * self.unit, rows * self.unit)]
