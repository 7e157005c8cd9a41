"""Reads a compiled module, which is an ELF file."""

import struct


def _section_sizes(image):
    (table,) = struct.unpack_from("<Q", image, 0x28)
    size, count, names_index = struct.unpack_from("<3H", image, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", image, table + index * size) for index in range(count)]
    names = headers[names_index][1]
    return {image[names + name : image.index(0, names + name)].decode(): size for name, _, size in headers}


def shared_bytes(launch, image):
    """Static and dynamic together, with what the driver reserves. Fails if the image lacks the kernel."""
    sizes = _section_sizes(image)
    assert f".text.{launch.kernel}" in sizes
    return launch.shared_bytes + sizes.get(f".nv.shared.{launch.kernel}", 0)
