"""The adapters of a loaded model, among which a request chooses by name."""

from collections.abc import Sequence

from sluice.errors import InputError
from sluice.lora.adapters import Adapter

SALT_MARK = b"\xff"  # No text encodes to this byte, so no `cache_salt` can pass for an adapter's salt.


class LoadedAdapters:
    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.descriptions = {each.name: each.description for each in adapters}
        self._salts = [SALT_MARK + each.digest() if each.pairs else b"" for each in adapters]

    def number(self, name: object) -> int:
        """Return the number of the adapter that a request's `lora` names."""
        names = list(self.descriptions)
        if name not in names:
            remedy = "load the model with lora={NAME: PATH} to choose by name"
            if offered := ", ".join(filter(None, names)):
                remedy = f"name one of {offered}"
            raise InputError(f"no adapter is called {name!r:.80}; {remedy}")
        return names.index(name)

    def salted(self, number: int, salts: dict[int, bytes]) -> dict[int, bytes]:
        """Add the adapter to a request's salts, so that no other shares its cached state."""
        return {**salts, 0: salt + salts.get(0, b"")} if (salt := self._salts[number]) else salts
