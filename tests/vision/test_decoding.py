"""Ordinary images look to the model as they do in a viewer, and anything else is a one-line refusal."""

import io
import random
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from seeing import vision_of
from tiny_vision import drawing, encoded, tiny_vlm

from sluice import InputError
from sluice.vision.decoding import decoded

PICTURE = Image.open(io.BytesIO(drawing(96, 64))).convert("RGB")


def distance(image, expected):
    assert image.mode == "RGB" and image.size == expected.size
    return np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("format", "mode"),
    [*((format, "RGB") for format in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")),
     ("JPEG", "CMYK"), ("TIFF", "CMYK"), ("JPEG", "L"), ("PNG", "P"), ("PNG", "1"), ("PNG", "LA")],
)  # fmt: skip
def test_formats_and_colour_modes(format, mode):
    image = PICTURE.convert(mode)
    assert (
        distance(
            decoded(encoded(image, format, quality=95) if format != "TIFF" else encoded(image, format)), image
        )
        < 8
    )


@pytest.mark.parametrize("orientation", range(10))
def test_a_rotated_photograph_is_upright(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    for format in ("JPEG", "TIFF", "WEBP") if 0 < orientation < 9 else ("JPEG",):
        data = encoded(PICTURE, format, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert expected.size == ((64, 96) if 5 <= orientation <= 8 else (96, 64))
        assert distance(decoded(data), expected) == 0
        assert distance(decoded(decoded(Image.open(io.BytesIO(data)))), expected) == 0


def test_damaged_exif_data_is_ignored():
    assert decoded(encoded(PICTURE, "JPEG", exif=b"Exif\0\0nonsense")).size == PICTURE.size


@pytest.mark.parametrize(
    ("format", "mode"), [("PNG", "RGBA"), ("WEBP", "RGBA"), ("PNG", "LA"), ("GIF", "RGBA")]
)
def test_black_on_transparency_is_black_on_white(format, mode):
    image = Image.new("RGBA", (8, 8))
    image.paste((0, 0, 0, 255), (0, 0, 4, 8))
    seen = decoded(encoded(image.convert(mode), format, lossless=True))
    assert (seen.getpixel((1, 1)), seen.getpixel((6, 1))) == ((0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize(
    ("format", "scale", "dtype"), [("PNG", 257, "u2"), ("TIFF", 257, "i4"), ("TIFF", 1 / 255, "f4")]
)
def test_deep_greys_are_scaled_and_not_clipped(format, scale, dtype):
    grey = PICTURE.convert("L")
    assert (
        distance(
            decoded(encoded(Image.fromarray((np.asarray(grey, float) * scale).astype(dtype)), format)), grey
        )
        == 0
    )


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "MPO"])
def test_an_animation_gives_its_first_frame(format):
    data = encoded(PICTURE, format, save_all=True, append_images=[ImageOps.invert(PICTURE)])
    assert distance(decoded(data), PICTURE) < 15


@pytest.mark.parametrize(
    "data", [b"", b"hello", b"<svg/>", *(encoded(PICTURE, each) for each in ("EPS", "PDF", "PPM"))], ids=len
)
def test_other_files_are_refused(data):
    with pytest.raises(InputError, match="save it as JPEG"):
        decoded(data)


def test_an_opened_eps_is_never_loaded():
    with pytest.raises(InputError, match="save it as JPEG"):
        decoded(Image.open(io.BytesIO(encoded(PICTURE, "EPS"))))


@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = encoded(PICTURE)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with warnings.catch_warnings(record=True) as heard, pytest.raises(InputError, match="scale it down"):
        decoded(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert not heard


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_gives_an_image_or_one_line(format):
    data, chance = encoded(PICTURE, format), random.Random(0)
    with pytest.raises(InputError):
        decoded(data[: len(data) // 2])
    for _ in range(30):
        (damaged := bytearray(data))[chance.randrange(200)] = chance.randrange(256)
        try:
            assert decoded(bytes(damaged)).mode == "RGB"
        except InputError as error:
            assert "\n" not in str(error)


def test_a_pillow_image_is_copied():
    vision, image = vision_of(tiny_vlm("smolvlm")), PICTURE.copy()
    picture = vision.prepare(image)
    image.putpixel((0, 0), (1, 2, 3))
    assert distance(picture.source, PICTURE) == 0 and vision.prepare(image).digest != picture.digest
