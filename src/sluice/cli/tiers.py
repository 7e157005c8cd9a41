"""Formats the commands' reports on the memory tiers: where the weights are, and the traffic between tiers."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from sluice.cli import terminal
from sluice.util.units import MIB

if TYPE_CHECKING:
    from sluice import Engine
    from sluice.kernels.offload.usage import ByTier, Tiers, Traffic

GIGABYTE = 1e9
PLACES = {"vram": "in VRAM", "ram": "in RAM", "disk": "on disk"}
LINKS = {"vram": "VRAM", "ram": "RAM", "pcie": "PCIe", "disk": "disk"}
OWN_TIERS = {"cuda": "vram", "cpu": "ram"}


def is_resident(weight_bytes: "ByTier", device: str) -> bool:
    return bool(getattr(weight_bytes, OWN_TIERS[device]) == weight_bytes.total)


def placement(sizes: "ByTier") -> str:
    return ", ".join(f"{_size(size)} {PLACES[tier]}" for tier, size in asdict(sizes).items() if size)


def note_placement(engine: "Engine") -> None:
    """Say so if weights are offloaded. That costs speed, which nobody should find out by waiting."""
    sizes = engine.tiers().weight_bytes
    if not is_resident(sizes, engine.device):
        terminal.note(f"Weights: {placement(sizes)}. `sluice plan` estimates the speed.")


def weight_rows(tiers: "Tiers") -> dict[str, str]:
    return {"Weights": placement(tiers.weight_bytes)} | ({"Reader": tiers.reader} if tiers.reader else {})


def traffic_section(title: str, traffic: "Traffic") -> str:
    """Return a section to follow a table. It omits zeros, so it is empty while the weights are resident."""
    rows = {}
    if shares := _shares(traffic.choices):
        found = ", ".join(f"{share:.1%} {PLACES[tier]}" for tier, share in shares.items() if share)
        rows["Experts found"] = f"{found}, of {traffic.choices.total:,} choices"
    if traffic.moved_bytes:
        rows["Moved over PCIe"] = _size(traffic.moved_bytes)
    if traffic.computed_bytes:
        rows["Left to the CPU"] = _size(traffic.computed_bytes)
    if traffic.read_bytes:
        rate, ratio = _read_rate(traffic), _read_ratio(traffic)
        speed = "" if rate is None else f" at {rate / GIGABYTE:,.2f} GB/s"
        if traffic.early_seconds and (awaited := _awaited_rate(traffic)):
            speed += f" ({awaited / GIGABYTE:,.2f} while steps waited)"
        need = "" if ratio is None else f", {ratio:.2f} times the {_size(traffic.needed_bytes)} needed"
        rows["Read from disk"] = _size(traffic.read_bytes) + speed + need
    if traffic.prefetches or traffic.used_prefetches:
        rows["Prefetches"] = f"{traffic.prefetches:,} made, {traffic.used_prefetches:,} used"
    return f"\n\n{terminal.section(title, rows)}" if rows else ""


def weight_fields(tiers: "Tiers") -> dict[str, Any]:
    return {"weight_bytes": asdict(tiers.weight_bytes), "reader": tiers.reader}


def traffic_fields(traffic: "Traffic") -> dict[str, Any]:
    return asdict(traffic) | {
        "hit_rates": _shares(traffic.choices),
        "read_bytes_per_s": _read_rate(traffic),
        "awaited_bytes_per_s": _awaited_rate(traffic),
        "read_over_needed": _read_ratio(traffic),
    }


def hit_rate_field(choices: "ByTier", device: str) -> dict[str, float]:
    """Return the experts' hit rate, or nothing unless they are offloaded: only then are choices counted."""
    return {"expert_hit_rate": shares[OWN_TIERS[device]]} if (shares := _shares(choices)) else {}


def _shares(choices: "ByTier") -> dict[str, float] | None:
    return {tier: count / choices.total for tier, count in asdict(choices).items()} if choices.total else None


def _read_rate(traffic: "Traffic") -> float | None:
    return traffic.read_bytes / traffic.read_seconds if traffic.read_seconds else None


def _awaited_rate(traffic: "Traffic") -> float | None:
    """Return the bytes a second while steps waited. Unfinished prefetches make this a lower bound."""
    size, seconds = traffic.read_bytes - traffic.early_bytes, traffic.read_seconds - traffic.early_seconds
    return size / seconds if size > 0 and seconds > 0 else None


def _read_ratio(traffic: "Traffic") -> float | None:
    return traffic.read_bytes / traffic.needed_bytes if traffic.needed_bytes else None


def _size(size: int) -> str:
    return f"{size / MIB:,.1f} MiB"
