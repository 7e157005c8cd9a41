"""`sluice ps`: what the running servers have loaded."""

import math
import time
from typing import Any

import typer

from sluice.cli import terminal
from sluice.cli.local_server import running_servers
from sluice.cli.options import Json
from sluice.errors import SluiceError
from sluice.util.units import readable_size

_TIERS = {"vram": "VRAM", "ram": "RAM", "disk": "disk"}


def ps(as_json: Json = False) -> None:
    """List the models that running servers have loaded."""
    from sluice.cli.server_client import Client

    found, servers = running_servers(), []
    for url, _ in found:
        try:
            servers.append({"url": url, **Client(url).call("/status", expect="models")})
        except SluiceError as error:
            terminal.error(str(error))
    if as_json:
        terminal.print_json({"servers": servers})
    else:
        _show(servers)
        if not found:
            terminal.note("No server is running; `sluice serve` starts one.")
    if len(servers) < len(found):
        raise typer.Exit(1)


def _show(servers: list[dict[str, Any]]) -> None:
    if rows := [_row(server["url"], model) for server in servers for model in server["models"]]:
        terminal.write(terminal.columns(rows))
    for server in servers:
        if loading := server.get("loading"):
            terminal.note(
                f"The server at {server['url']} is loading {loading['name']}: {loading['share']:.0%}."
            )
        elif not server["models"]:
            terminal.note(f"The server at {server['url']} has no model loaded.")


def _row(url: str, model: dict[str, Any]) -> dict[str, str]:
    weights = {name: size for tier, name in _TIERS.items() if (size := model["weight_bytes"][tier])}
    return {
        "NAME": model["name"],
        "VRAM": readable_size(model["vram_bytes"]) if model["vram_bytes"] else "-",
        "RAM": readable_size(model["ram_bytes"]),
        "WEIGHTS": ", ".join(f"{size / sum(weights.values()):.0%} {name}" for name, size in weights.items()),
        "CONTEXT": f"{model['context']:,}",
        "REQUESTS": str(model["requests"]),
        "UNLOADS": _unloads(model),
        "SERVER": url,
    }


def _unloads(model: dict[str, Any]) -> str:
    if model["expires_at"] is None:
        return "never"
    seconds = max(0, math.ceil(model["expires_at"] - time.time()))
    return f"in {seconds} s" if seconds < 120 else f"in {round(seconds / 60):,} min"
