"""Decodes a file that comes as text."""

import base64
import re
from urllib.parse import unquote_to_bytes

DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)


def decoded_file(text: str) -> bytes:
    """Decode a data URL or bare base64, or raise ValueError. Base64 may be in lines, or lack its padding."""
    header = DATA_URL.match(text)
    data = unquote_to_bytes(text[header.end() if header else 0 :].encode(errors="replace"))
    if header and not header[1].lower().endswith(";base64"):
        return data
    data = data.translate(None, b" \t\r\n").rstrip(b"=")
    return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
