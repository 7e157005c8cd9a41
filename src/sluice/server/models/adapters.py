"""Puts the models that differ only in their LoRA adapters on one engine, with one copy of their base."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sluice.catalog.names import existing_path
from sluice.lora.choice import NONE, parse_choice
from sluice.server.models.served import ServedModel, short_name
from sluice.util.arguments import name_key


def with_adapters(base: ServedModel, given: object) -> list[ServedModel]:
    """Return the base, and a model for each value of --lora. One with the base's own name takes its place."""
    choice = parse_choice(given)
    bare = [NONE] * choice.bare
    models = [replace(base, settings={**base.settings, "lora": bare})] if bare else [base]
    for file in choice.files:
        settings = {**base.settings, "lora": [*bare, str(file)]}
        name = _name_of(file.path) + f":{file.scale:g}" * (file.scale != 1)
        if _place(file.path) == _place(base.location):
            models[0] = replace(base, settings=settings)
        else:
            models.append(replace(base, name=name, aliases=(), settings=settings))
    return models


def _name_of(path: str) -> str:
    """A file in a PEFT folder stands for the folder."""
    return short_name(str(Path(path).parent) if Path(path).stem.startswith("adapter_") else path)


def unnamed_bases(models: Sequence[ServedModel], common: ServedModel) -> list[ServedModel]:
    """Return the local models that only tables with adapters name. Discovery would load them again."""
    taken, bases = {name_key(name) for model in models for name in model.names}, []
    for model in filter(has_adapter, models):
        base = replace(common, name=model.location, location=model.location)
        if (
            _key(base) == _key(model)
            and not existing_path(base.location)
            and name_key(base.name) not in taken
        ):
            taken.add(name_key(base.name))
            bases.append(base)
    return bases


def sharing_bases(models: Sequence[ServedModel]) -> list[ServedModel]:
    """Return one model for each engine. One with an adapter joins the first that is otherwise the same."""
    hosts: list[ServedModel] = []
    for model in sorted(models, key=has_adapter):
        alike = (number for number, host in enumerate(hosts) if _key(host) == _key(model))
        if (number := next(alike, None) if has_adapter(model) else None) is None:
            hosts.append(model)
        else:
            hosts[number] = _joined(hosts[number], model)
    return hosts


def has_adapter(model: ServedModel) -> bool:
    return bool(parse_choice(model.settings.get("lora")).files)


def _joined(host: ServedModel, guest: ServedModel) -> ServedModel:
    guests = [*host.guests, replace(guest, adapter=guest.name)]
    return replace(host, guests=guests, keep_alive=max(host.keep_alive, guest.keep_alive))


def _key(model: ServedModel) -> tuple[object, dict[str, Any]]:
    return _place(model.location), {name: value for name, value in model.settings.items() if name != "lora"}


def _place(location: str) -> object:
    return path.resolve() if (path := existing_path(location)) else name_key(location)
