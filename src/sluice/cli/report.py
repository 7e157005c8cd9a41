"""Formats the commands' reports on an engine and an answer."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from sluice.cli import terminal
from sluice.util.units import MIB

if TYPE_CHECKING:
    from sluice import Engine, Generation
    from sluice.cli.session import Figures, Session


def answer_fields(answer: "Generation") -> dict[str, Any]:
    counts = "prompt_tokens", "kept_tokens", "cached_tokens"
    names = "text", "token_ids", *counts, "finish_reason", "ttft_s", "decode_tok_s"
    fields = {name: getattr(answer, name) for name in names} | asdict(answer.reply)
    return fields | ({} if answer.tokens_per_step is None else {"tokens_per_step": answer.tokens_per_step})


def answer_summary(answer: "Figures") -> str:
    kept = "" if answer.kept_tokens is None else f"{answer.kept_tokens:,} kept, "
    parts = [f"{answer.prompt_tokens:,} prompt tokens ({kept}{answer.cached_tokens:,} cached)"]
    if answer.ttft_s is not None:
        parts.append(f"first token in {answer.ttft_s:.3f} s")
    speed = "" if answer.decode_tok_s is None else f" at {answer.decode_tok_s:,.1f} tok/s"
    parts.append(f"{answer.new_tokens:,} new tokens{speed}")
    if answer.tokens_per_step is not None:
        parts.append(f"{answer.tokens_per_step:.2f} tokens per step")
    return ", ".join(parts)


def note_ending(answer: "Figures | None", model: "Engine | Session", *, summary: bool) -> None:
    """Say if the prompt was compressed, and why an answer did not end by itself."""
    if answer is None:
        return
    if answer.kept_tokens is not None:
        terminal.note(f"Compressed: kept {answer.kept_tokens:,} of {answer.prompt_tokens:,} prompt tokens.")
    if answer.finish_reason == "length":
        if answer.context_used >= (context := model.context):
            terminal.note(f"The answer was cut short: the context of {context:,} tokens is full; raise -c.")
        else:
            terminal.note(f"The answer was cut short: it reached --max-tokens ({answer.new_tokens:,}).")
    if summary:
        terminal.note(answer_summary(answer))


def spill_row(engine: "Engine") -> dict[str, str]:
    status = engine.status()
    if not (status.ram_pages or status.ram_states or status.spilled_pages):
        return {}
    held = f"{status.ram_pages:,} pages" + f" and {status.ram_states:,} states" * bool(status.ram_states)
    return {
        "KV in RAM": f"{held}; {status.spilled_pages:,} pages moved there, {status.restored_pages:,} back"
    }


def draft_row(engine: "Engine") -> dict[str, str]:
    return {"Draft": engine.draft} if engine.draft else {}


def note_draft(engine: "Engine") -> None:
    if engine.draft:
        terminal.note(f"Draft: {engine.draft}.")


def peak_memory_fields(engine: "Engine") -> dict[str, float | None]:
    vram, ram = engine.peak_memory()
    return {
        "peak_vram_mb": None if vram is None else round(vram / MIB, 1),
        "peak_ram_mb": round(ram / MIB, 1),
    }


def peak_memory_summary(engine: "Engine") -> str:
    vram, ram = engine.peak_memory()
    return ("" if vram is None else f"{vram / MIB:,.0f} MiB of VRAM, ") + f"{ram / MIB:,.0f} MiB of RAM"


def note_layer_times(engine: "Engine") -> None:
    if engine.sparsity:
        from sluice.sparsity.setup import profile_lines

        for line in profile_lines(engine.sparsity):
            terminal.note(line)
    stages = engine.layer_times()
    total = sum(seconds for _, seconds in stages)
    width = max(len(name) for name, _ in stages)
    terminal.note(f"One decode step on {engine.description}:")
    for name, seconds in [*stages, ("total", total)]:
        terminal.note(f"  {name:<{width}} {seconds * 1e3:9.3f} ms {seconds / total:7.1%}")
