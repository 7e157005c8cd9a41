"""Checks a finished answer against the schema that it was held to."""

import json
from collections.abc import Mapping
from typing import Any

from sluice.errors import SluiceError, one_line


def check_answer(text: str, schema: Mapping[str, Any], what: str) -> None:
    """Raise a `SluiceError` if the JSON `text` breaks `schema`. `what` names the text in the message."""
    import jsonschema
    from referencing import Registry

    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SluiceError(f"{what} is not valid JSON ({one_line(error)}); ask again") from None
    validator = jsonschema.Draft202012Validator(schema, registry=Registry())
    if error := next(validator.iter_errors(value), None):
        raise SluiceError(f"{what} breaks its schema ({one_line(error.message):.200}); ask again")
