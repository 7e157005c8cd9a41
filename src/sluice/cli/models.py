"""`sluice pull`, `list`, `show` and `rm`: the models on this machine. None of them imports torch."""

import json
import re
import textwrap
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sluice.cli import terminal
from sluice.cli.options import DEFAULT_MODEL, Json, Verbose
from sluice.errors import ModelError
from sluice.util.units import readable_size

if TYPE_CHECKING:
    from sluice.catalog import Details

Name = Annotated[str, typer.Argument(metavar="MODEL", help="A name that `sluice list` shows, or a path.")]
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def pull(
    name: Annotated[
        str, typer.Argument(metavar="MODEL", help="OWNER/REPO, OWNER/REPO:QUANT or a hub address.")
    ],
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Download a model from the Hugging Face hub, with any draft and vision tower, and print its name."""
    from sluice.catalog.hub.download import fetch_companions
    from sluice.catalog.names import pulled

    entry = pulled(name)
    if entry.source == "hub":
        fetch_companions(entry.name, entry.path)
    if as_json:
        terminal.print_json({"name": entry.name, "source": entry.source, "location": str(entry.path)})
    else:
        _print(entry.name)


def list_(
    everything: Annotated[
        bool, typer.Option("-a", "--all", help="Add what is unfinished or does not run, and say why.")
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """List the models that the hub's cache, Ollama and LM Studio hold. Any of the names works with -m."""
    from sluice.catalog.local import entries, survey

    models, others = [], {}
    for entry, details in survey(entries()):
        if isinstance(details, ModelError):
            others[entry.name] = re.sub(rf"^{re.escape(str(entry.path))}(/|: | )", "", str(details))
        else:
            facts = {name: getattr(details, name) for name in ("family", "parameters", "quantization")}
            models.append(asdict(entry.model(details)) | facts)
    if as_json:
        terminal.print_json({"models": models} | ({"unusable": others} if everything else {}))
        return
    if models:
        _print(_listing(models))
    else:
        terminal.note(f"No model is here yet. Download one, as with `sluice pull {DEFAULT_MODEL}`.")
    if others and everything:
        _print("\n" * bool(models) + terminal.section("Not usable", others))
    elif others:
        terminal.note(f"{len(others)} more cannot be used; `sluice list --all` says why.")


def _listing(models: list[dict[str, Any]]) -> str:
    rows = [
        {
            "NAME": model["name"],
            "SOURCE": model["source"],
            "PARAMETERS": _count(model["parameters"]),
            "QUANTIZATION": model["quantization"],
            "SIZE": readable_size(model["size"]),
            "MODIFIED": _day(model["modified"]),
        }
        for model in models
    ]
    return terminal.columns(rows)


def show(
    name: Name,
    template: Annotated[bool, typer.Option("--template", help="Print only the chat template.")] = False,
    license: Annotated[bool, typer.Option("--license", help="Print only the licence.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Describe a model on this machine, with its stored parameters and system prompt."""
    from sluice.catalog import describe
    from sluice.catalog.names import local_path

    details = describe(path := local_path(name))
    if as_json:
        # Round-tripping turns the NaN and infinities that a header may hold into nulls, which JSON has.
        fields = json.dumps({"name": name, "location": str(path), **vars(details)})
        terminal.print_json(json.loads(fields, parse_constant=lambda constant: None))
    elif template or license:
        for wanted, title, text in (
            (template, "chat template", details.template),
            (license, "licence", details.license),
        ):
            if wanted and not text:
                raise ModelError(f"{name} stores no {title}")
            if wanted:
                _print(text)
    else:
        _print(_description(name, path, details))


def _description(name: str, path: Path, details: "Details") -> str:
    abilities = {"chat": details.template, "tools": details.tools, "thinking": details.thinking}
    rows = {
        "Model": name,
        "Family": details.family,
        "Parameters": _count(details.parameters),
        "Weights": f"{details.quantization}, {details.format}, {readable_size(details.size)}",
        "Context": details.context and f"{details.context:,} tokens",
        "Template": ", ".join(ability for ability, has in abilities.items() if has) or "none stored",
        "Licence": textwrap.shorten(details.license.strip().partition("\n\n")[0], 80, placeholder="..."),
        "Modified": _day(details.modified),
        "Location": str(path),
    }
    messages = "\n".join(f"{message['role']}: {message['content']}" for message in details.messages)
    sections = {
        "Defaults": _values(details.options),
        "Ollama's parameters that have no effect here": _values(details.ignored),
        "System prompt": details.system,
        "Opening messages": messages,
    }
    overview = terminal.table({label: str(value) for label, value in rows.items() if value})
    parts = (f"{title}\n{textwrap.indent(text, '  ')}" for title, text in sections.items() if text)
    return "\n\n".join([overview, *parts])


def rm(
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Names that `sluice list` shows.")],
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Remove models, or their unfinished downloads, from the hub's cache."""
    from sluice.catalog.removing import removable

    models = {model.name: model for model in map(removable, names)}  # One bad name removes nothing.
    freed = {name: model.remove() for name, model in models.items()}
    if as_json:
        terminal.print_json({"removed": [{"name": name, "freed": size} for name, size in freed.items()]})
    else:
        _print(
            "\n".join(f"Removed {name}, which freed {readable_size(size)}." for name, size in freed.items())
        )


def _values(options: Mapping[str, Any]) -> str:
    rows = {name: json.dumps(value, ensure_ascii=False) for name, value in options.items()}
    return terminal.table(rows) if rows else ""


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:,.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"


def _day(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(seconds))


def _print(text: str) -> None:
    """A model's files are a stranger's, so their control characters must not reach the terminal."""
    print(_CONTROL.sub("\ufffd", text.replace("\r\n", "\n")))
