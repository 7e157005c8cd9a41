"""Finds the Jinja chat templates in a folder's files or a GGUF's metadata."""

from pathlib import Path

from sluice.catalog.files import read_json, read_text
from sluice.util.fields import Fields

DEFAULT, TOOL_USE = "default", "tool_use"
GGUF_KEY = "tokenizer.chat_template"


def named_templates(source: Path | Fields) -> dict[str, str]:
    """Return the Jinja source of each template in a folder or a GGUF's metadata, by its name."""
    named = _from_folder(source) if isinstance(source, Path) else _from_gguf(source)
    return {name: text for name, text in named.items() if text}


def _from_gguf(metadata: Fields) -> dict[str, str]:
    further = {
        key.removeprefix(f"{GGUF_KEY}."): key for key in metadata.values if key.startswith(f"{GGUF_KEY}.")
    }
    return {name: metadata.text(key, "") for name, key in {**further, DEFAULT: GGUF_KEY}.items()}


def _from_folder(folder: Path) -> dict[str, str]:
    """As in transformers, template files take the place of all templates in the tokenizer's settings."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files[DEFAULT] = default
    if files:
        return {name: read_text(path) for name, path in files.items()}
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if "chat_template" not in settings:  # A multimodal model may keep it with its processor.
        settings = read_json(folder / "chat_template.json", optional=True)
    if type(settings.get("chat_template")) is list:
        entries = (Fields(settings.source, entry) for entry in settings.array("chat_template", dict))
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {DEFAULT: settings.text("chat_template", "")}
