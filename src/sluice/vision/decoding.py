"""Decodes an image as a viewer would show it. Pillow is imported only when the first one arrives."""

import io
import threading
import warnings
from typing import TYPE_CHECKING

import numpy as np

from sluice.errors import InputError, one_line

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow reads many more, and for some of those it starts another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
STEREO_JPEG = "MPO"  # Pillow gives this name to a phone's JPEG that has further frames.
MAX_PIXELS = 80_000_000
OTHER_FORMAT = "save it as JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF"
_QUIET = threading.Lock()  # The warnings' filters belong to the whole process.


def decoded(source: "bytes | Image") -> "Image":
    """Return the first frame as upright RGB, with white behind whatever is transparent."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = _opened(source) if isinstance(source, bytes) else source
        if image.format not in (None, STEREO_JPEG, *FORMATS):
            raise UnidentifiedImageError
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if not image.width or not image.height:
            raise ValueError("it has no pixels")
        image.load()
        return _upright(_rgb(image), image)
    except UnidentifiedImageError:
        raise InputError(f"an image is not of a kind that Sluice reads; {OTHER_FORMAT}") from None
    except Image.DecompressionBombError:
        raise InputError(f"an image has more than {MAX_PIXELS:,} pixels; scale it down") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise InputError(f"an image is damaged ({one_line(error):.120}); send the whole file") from None


def _opened(data: bytes) -> "Image":
    """Read the header. Pillow's own warning about a large image would only repeat our refusal."""
    from PIL import Image

    with _QUIET, warnings.catch_warnings(action="ignore"):
        return Image.open(io.BytesIO(data), formats=FORMATS)


def _rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # Pillow would clip these greys at 255, and not scale them.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = next(each for each in (1, 255, np.inf) if values.max() <= each)
        white = 65535 if image.mode.startswith("I;16") or white == np.inf else white
        image = Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    colours, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    page.paste(colours, mask=colours)
    return page


def _upright(image: "Image", original: "Image") -> "Image":
    """Follow the EXIF orientation. Viewers show a picture with damaged EXIF data as it is stored."""
    from PIL import ExifTags, Image

    turns = (
        *("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE"),
        *("ROTATE_270", "TRANSVERSE", "ROTATE_90"),
    )
    try:
        with _QUIET, warnings.catch_warnings(action="ignore"):
            turn = dict(enumerate(turns, 2)).get(original.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # As above.
        turn = None
    image.info = {}
    return image.transpose(Image.Transpose[turn]) if turn else image
