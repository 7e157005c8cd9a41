"""Where a model's chat templates are kept: a folder's files, a GGUF's metadata, or a file of the user's."""

from pathlib import Path

from sluice.checkpoint.fields import Fields
from sluice.checkpoint.files import read_json, read_text
from sluice.errors import InputError
from sluice.text_files import file_text

DEFAULT, TOOL_USE = "default", "tool_use"
GGUF_KEY = "tokenizer.chat_template"


def named_templates(source: Path | Fields) -> dict[str, str]:
    """Returns the Jinja source of each template in a folder or a GGUF's metadata, by its name."""
    named = _from_folder(source) if isinstance(source, Path) else _from_gguf(source)
    return {name: text for name, text in named.items() if text}


def given_template(path: str) -> str:
    """Returns the text of a template file. Any text is valid Jinja, so it must also mention the messages."""
    text = file_text(path)
    if "messages" not in text or "{%" not in text:
        raise InputError(f"{path} is not a chat template; give a Jinja file that prints `messages`")
    return text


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
    if "chat_template" not in settings:  # a multimodal model may keep it with its processor
        settings = read_json(folder / "chat_template.json", optional=True)
    if type(settings.get("chat_template")) is list:
        entries = (Fields(settings.source, entry) for entry in settings.array("chat_template", dict))
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {DEFAULT: settings.text("chat_template", "")}
