"""Describes models in Ollama's terms, for /api/tags, /api/show and /api/ps. All of it reads the disk."""

import asyncio
import json
import time
from collections.abc import Iterable
from contextlib import closing
from functools import lru_cache
from typing import Any

from sluice.catalog import Details
from sluice.catalog.ollama import PENALTIES, SAMPLING
from sluice.checkpoint import open_checkpoint
from sluice.errors import SluiceError
from sluice.server.images import described
from sluice.server.models.resident import Resident
from sluice.server.models.served import ServedModel, details_of, path_of
from sluice.server.ollama.replies import timestamp
from sluice.text.infill_markers import has_markers
from sluice.util.arguments import MAX_SECONDS

_PARAMETERS = {  # from our names to Ollama's
    **{own: name for name, own in SAMPLING.items()},
    **{name: name for name in (*PENALTIES, "seed", "stop")},
    "max_tokens": "num_predict",
}


def tagged(name: str) -> str:
    """Apps add the default tag to a name that has none, and then look for it in the list."""
    return name if ":" in name else f"{name}:latest"


def longest_context(served: ServedModel) -> int:
    return details_of(served).context


def available(models: Iterable[ServedModel]) -> list[dict[str, Any]]:
    """Lists each model under every name that it has, the newest first."""
    pairs = sorted(((each, described(each)) for each in models), key=lambda pair: -pair[1].modified)
    return [
        _row(name, details) | {"modified_at": timestamp(details.modified), "size": details.size}
        for served, details in pairs
        for name in served.names
    ]


async def loaded(residents: Iterable[Resident]) -> list[dict[str, Any]]:
    """The figures are taken before any wait, during which a model might be unloaded."""
    figures = [(each.served, each.engine.sees_images, _figures(each)) for each in residents]
    return await asyncio.to_thread(
        lambda: [_row(each.name, described(each, sees)) | own for each, sees, own in figures]
    )


def _figures(resident: Resident) -> dict[str, Any]:
    """Clients say that a model runs partly on the CPU whenever its size is more than its VRAM."""
    is_all_on_card = resident.vram_bytes and resident.plan and resident.plan.placement is None
    return {
        "size": resident.vram_bytes + (0 if is_all_on_card else resident.ram_bytes),
        "size_vram": resident.vram_bytes,
        "expires_at": timestamp(min(resident.expires_at, time.time() + MAX_SECONDS)),
        "context_length": resident.engine.context,
    }


def shown(served: ServedModel, context: int | None, sees_images: bool | None) -> dict[str, Any]:
    """The last two are the engine's, if the model is loaded. Continue fits its prompts to `num_ctx`."""
    details = described(served, sees_images)
    options = {**details.options, **served.defaults}
    stated = {_PARAMETERS[name]: value for name, value in options.items() if name in _PARAMETERS}
    stated["num_ctx"] = context or details.ignored.get("num_ctx")
    parameters = [
        (name, json.dumps(each, ensure_ascii=False))
        for name, value in stated.items()
        for each in (value if isinstance(value, list) else [value])
        if each is not None
    ]
    modelfile = [f"FROM {tagged(served.name)}", *(f"PARAMETER {name} {value}" for name, value in parameters)]
    modelfile += [f'SYSTEM """{details.system}"""'] if details.system else []
    inserts = bool(details.format) and _fills_middle(served.location, details.digest)
    misleads = ".Suffix" in details.template and not inserts  # Editors would send a suffix.
    return {
        "license": details.license,
        "modelfile": "\n".join(modelfile) + "\n",
        "parameters": "\n".join(f"{name:<30} {value}" for name, value in parameters),
        "template": "" if misleads else details.template,
        "system": details.system,
        "messages": list(details.messages),
        "details": _summary(details),
        "model_info": _model_info(details),
        "capabilities": _capabilities(details) + ["insert"] * inserts,
        "modified_at": timestamp(details.modified),
    }


@lru_cache
def _fills_middle(location: str, digest: str) -> bool:
    """This reads the vocabulary, which is too slow for a list of models. `digest` renews the answer."""
    try:
        with closing(open_checkpoint(path_of(location))) as checkpoint:
            return has_markers(checkpoint)
    except SluiceError:
        return False


def _row(name: str, details: Details) -> dict[str, Any]:
    return {
        **dict.fromkeys(("name", "model"), tagged(name)),
        "digest": details.digest,
        "details": _summary(details),
        "capabilities": _capabilities(details),
    }


def _summary(details: Details) -> dict[str, Any]:
    count = details.parameters
    return {
        "parent_model": "",
        "format": details.format,
        "family": details.family,
        "families": [details.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": details.quantization,
    }


def _capabilities(details: Details) -> list[str]:
    if details.task != "generate":
        return ["embedding"] * (details.task == "embed")
    has = {
        "completion": True,
        "vision": details.sees_images,
        "tools": details.tools,
        "thinking": details.thinking,
    }
    return [name for name in has if has[name]]


def _model_info(details: Details) -> dict[str, Any]:
    """Returns a GGUF's metadata. Other formats get the keys that apps read."""
    metadata = details.metadata if details.format == "gguf" else {}
    info = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.chat_template")}
    info |= {"general.architecture": details.family, "general.parameter_count": details.parameters}
    info |= {f"{details.family}.context_length": details.context} if details.context else {}
    return json.loads(json.dumps(info), parse_constant=lambda constant: None)  # JSON has no NaN.
