"""Reads the models of `serve` from its flags and its TOML file, and checks them before anything is loaded."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sluice.errors import InputError
from sluice.lora.choice import NONE, parse_choice
from sluice.sampling.options import LARGEST_VOCABULARY, MAX_TOKENS, SAMPLING_OPTIONS, resolve_sampling
from sluice.server.models.adapters import sharing_bases, unnamed_bases, with_adapters
from sluice.server.models.served import REASONING_OPTIONS, ServedModel, ServedModels, called, short_name
from sluice.settings import SETTINGS, check_settings
from sluice.text.parsers.stops import check_stops
from sluice.text.template.chat_options import ChatOptions
from sluice.util.arguments import check_names, parse_duration, whole_number
from sluice.util.text_files import file_text

MAX_CHARACTERS = 1 << 20
_BUDGETS = ("vram", "ram")
_SETTINGS = [name for name in SETTINGS if name not in _BUDGETS]
_DEFAULTS = [*SAMPLING_OPTIONS, "max_tokens", "stop", *REASONING_OPTIONS]
_PATHS = ("model", "draft", "compress", "chat_template", "calib_data", "mmproj")


def served_models(given: Sequence[str], config: str | None, common: ServedModel) -> ServedModels:
    """`given` are the values of -m, and `common` holds the other flags, which a model's table overrides."""
    settings = dict(common.settings)
    if (adapters := settings.pop("lora", None)) and len(given) != 1:
        raise InputError("an adapter suits one model; give --lora with one -m, or lora in a --config table")
    common = replace(common, settings=settings)
    configured = _configured(config, common) if config is not None else []
    if not given:
        hosts = sharing_bases([*configured, *unnamed_bases(configured, common)])
        return ServedModels(hosts, lambda: _local(common), common.settings)
    named = [_named(model, configured, common) for model in given]
    return ServedModels(sharing_bases(with_adapters(named[0], adapters) if adapters else named))


def _named(model: str, configured: list[ServedModel], common: ServedModel) -> ServedModel:
    """-m names a table, or else a model. A table with that model's name and no `model` key applies to it."""
    if found := called(model, configured):
        return found
    table = called(name := short_name(model), [each for each in configured if each.name == each.location])
    return replace(table or common, name=name, location=model)


def _local(common: ServedModel) -> list[ServedModel]:
    from sluice.catalog import local_models

    return [replace(common, name=each.name, location=each.location) for each in local_models()]


def _configured(path: str, common: ServedModel) -> list[ServedModel]:
    if len(text := file_text(path, MAX_CHARACTERS + 1)) > MAX_CHARACTERS:
        raise InputError(f"{path} is over {MAX_CHARACTERS:,} characters long; give a TOML file of models")
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML ({error}); correct it") from None
    tables = document.pop("models", {})
    if document or not isinstance(tables, dict):
        stray = next(iter(document), "models")
        raise InputError(f'{path} has the key {stray!r:.80}; give only tables such as [models."NAME"]')
    models: list[ServedModel] = []
    for name, table in tables.items():
        try:
            models.append(_model(name, table, Path(path).expanduser().parent, common, models))
        except InputError as error:
            raise InputError(f"{path}, model {name!r:.80}: {error}") from None
    return models


def _model(
    name: str, table: object, folder: Path, common: ServedModel, earlier: list[ServedModel]
) -> ServedModel:
    """A table with an adapter may name an earlier table as its model, and then starts from that one."""
    if not isinstance(table, dict) or not name.strip():
        raise InputError('it is not a table with a name; begin it with [models."NAME"]')
    given = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if budget := next((key for key in _BUDGETS if key in given), None):
        raise InputError(f"all models share one {budget.upper()} budget; give it as --{budget}")
    if any(isinstance(value, dict) for key, value in given.items() if key != "logit_bias"):
        raise InputError('it holds another table; put quotes around a name with dots: [models."qwen3.5:9b"]')
    check_names("key", given, ["model", "aliases", "keep_alive", *_SETTINGS, *_DEFAULTS])
    base = called(str(given.get("model")), earlier) if "lora" in given else None
    given |= {key: _beside(folder, given[key]) for key in _PATHS if key in given}
    if "lora" in given:
        choice = parse_choice(given["lora"])
        files = (replace(file, path=_beside(folder, file.path)) for file in choice.files)
        given["lora"] = [NONE] * choice.bare + list(map(str, files))
    if base:
        common, given["model"] = base, base.location
    location, aliases = given.get("model", name), given.get("aliases", [])
    aliases = aliases if isinstance(aliases, list) else [aliases]
    if not all(isinstance(each, str) and each.strip() for each in (location, *aliases)):
        raise InputError("model and aliases take names; give each in quotes")
    settings = {**common.settings, **{key: given[key] for key in _SETTINGS if key in given}}
    defaults = {**common.defaults, **{key: given[key] for key in _DEFAULTS if key in given}}
    check_settings(settings)
    _check_defaults(defaults)
    keep_alive = parse_duration("keep_alive", given["keep_alive"]) if "keep_alive" in given else None
    return ServedModel(
        name, location, aliases, settings, defaults, common.keep_alive if keep_alive is None else keep_alive
    )


def _beside(folder: Path, value: Any) -> Any:
    """A relative path starts at the file's folder."""
    if isinstance(value, list):
        return [_beside(folder, each) for each in value]
    return str(folder / value) if isinstance(value, str) and value and (folder / value).exists() else value


def _check_defaults(defaults: Mapping[str, Any]) -> None:
    resolve_sampling(defaults, {}, LARGEST_VOCABULARY)
    MAX_TOKENS.resolve("max_tokens", defaults.get("max_tokens"))
    check_stops(defaults.get("stop", ()))
    ChatOptions.of(defaults)
    whole_number("reasoning_budget", defaults.get("reasoning_budget", 0), 0)
