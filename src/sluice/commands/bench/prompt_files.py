"""Reads conversations to answer from a JSON Lines file, or from plain text with one prompt per line."""

import gzip
import io
import json
import zlib
from pathlib import Path
from typing import Any

from sluice.errors import InputError, one_line
from sluice.util.json_values import parsed_or_none
from sluice.util.text_files import text_lines

GZIP_MAGIC = b"\x1f\x8b"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PROMPT_KEYS = ("messages", "prompt", "problem", "question", "instruction", "text", "turns")  # by priority
ROLES = ("system", "developer", "user", "assistant", "tool")

Conversation = list[dict[str, str]]


def read_prompts(path: Path) -> list[Conversation]:
    """Reads the file's conversations. Final assistant messages are dropped, so each awaits an answer."""
    lines = _read_lines(path)
    filled = {f"line {number}": line for number, line in enumerate(lines, 1) if line.strip()}
    if _is_json(path, next(iter(filled.values()), "")):
        entries = _array(lines) or {place: _parse(path, place, line) for place, line in filled.items()}
    else:
        entries = {place: line.strip() for place, line in filled.items()}
    if not entries:
        raise InputError(f"{path} holds no prompts; give one a line, as text or as JSON")
    conversations = []
    for place, entry in entries.items():
        try:
            conversations.append(_conversation(entry))
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
    return conversations


def _read_lines(path: Path) -> list[str]:
    try:
        data = path.expanduser().read_bytes()
        data = gzip.decompress(data) if data.startswith(GZIP_MAGIC) else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({one_line(error)}); get it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; give a file of prompts") from error
    # Files that were joined end to end have a byte-order mark at each seam.
    return [
        line.removeprefix("\ufeff") for line in text_lines(io.BufferedReader(io.BytesIO(data)), str(path))
    ]


def _is_json(path: Path, first_line: str) -> bool:
    """Decides by the file's suffix. Without a known suffix, as for a pipe, the first line decides."""
    name = path.name.lower().removesuffix(".gz")
    if name.endswith((*JSON_SUFFIXES, ".txt")):
        return name.endswith(JSON_SUFFIXES)
    return first_line.lstrip().startswith('{"')


def _array(lines: list[str]) -> dict[str, Any]:
    """Returns the entries of a file that is one JSON array, and an empty mapping for any other file."""
    whole = parsed_or_none("".join(lines))
    return {f"entry {at}": entry for at, entry in enumerate(whole, 1)} if isinstance(whole, list) else {}


def _parse(path: Path, place: str, line: str) -> Any:
    try:
        return json.loads(line.rstrip(), strict=False)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(
            f"{path}, {place}: this is not JSON ({reason}); put one object or string on each line, "
            "or name a file of plain text .txt"
        ) from None


def _conversation(entry: Any) -> Conversation:
    prompt = _prompt_of(entry) if isinstance(entry, dict) else entry
    if isinstance(entry, dict) and isinstance(prompt, list):
        messages = list(map(_message, prompt))
    else:
        messages = [{"role": "user", "content": _text(prompt)}]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise InputError("the user asks nothing; give a prompt, or remove this one")
    return messages


def _prompt_of(entry: dict[str, Any]) -> Any:
    fields = {key.lower(): value for key, value in entry.items() if value is not None}
    key = next((key for key in PROMPT_KEYS if key in fields), None)
    if key is None:
        raise InputError(f"there is no prompt among {list(entry)!r:.80}; name it {' or '.join(PROMPT_KEYS)}")
    prompt = fields[key]
    if key == "turns" and isinstance(prompt, list) and prompt and isinstance(prompt[0], str):
        return prompt[0]  # The user's later turns follow answers that the file does not have.
    if key == "instruction" and fields.get("input"):
        return f"{_text(prompt)}\n\n{_text(fields['input'])}"
    return prompt


def _message(message: Any) -> dict[str, str]:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str) and "content" in message):
        raise InputError(f"{message!r:.80} is not a message; give an object with a role and a content")
    role, content = message["role"].strip().lower(), message["content"]
    if role not in ROLES:
        raise InputError(f"{message['role']!r:.80} is not a role; give {' or '.join(ROLES)}")
    if isinstance(content, list):
        content = "".join(
            _text(part.get("text", part) if isinstance(part, dict) else part) for part in content
        )
    return {"role": role, "content": _text("" if content is None else content)}


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{value!r:.80} is not text; give a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError("the text has half of a surrogate pair; correct its \\u escapes") from None
    return value
