"""The families of models that Sluice runs. Every `Family` that a file of this package defines is found."""

import importlib
import pkgutil

from sluice.specs.encoders import EncoderFamily
from sluice.specs.family import Family

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
_FOUND = [each for module in _MODULES for each in vars(module).values() if isinstance(each, Family)]
ENCODERS = {each.name: each for each in _FOUND if isinstance(each, EncoderFamily)}
FAMILIES = {each.name: each for each in _FOUND if not isinstance(each, EncoderFamily)}  # the decoders
