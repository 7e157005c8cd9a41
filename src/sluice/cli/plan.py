"""`sluice plan`: the memory that a model would take."""

from sluice.cli import terminal
from sluice.cli.options import Json, ModelOptions, Verbose
from sluice.cli.report import MIB


def plan(model: ModelOptions, as_json: Json = False, verbose: Verbose = False) -> None:
    """Show the memory that a model would take, without loading its weights."""
    keywords = model.keywords()

    from sluice.engine.plan import plan_model

    memory = plan_model(**keywords)
    if as_json:
        names = "model", "device", "context", "cache_tokens", "max_batch", "chunk_tokens", "total", "budget"
        terminal.print_json({name: getattr(memory, name) for name in (*names, "state_slots", "parts")})
        return
    rows = {
        "Model": memory.model,
        "Device": memory.device,
        "Context": f"{memory.context:,} tokens",
        "KV pool": f"{memory.cache_tokens:,} tokens, shared by up to {memory.max_batch} sequences",
        "Prompt chunk": f"{memory.chunk_tokens:,} tokens",
    }
    if memory.state_slots:
        rows["Recurrent states"] = f"{memory.state_slots}, for running sequences and snapshots"
    sizes = memory.parts | {"total": memory.total, "budget": memory.budget}
    print(terminal.table(rows), end="\n\n")
    print(terminal.table({name: f"{size / MIB:>10,.1f} MiB" for name, size in sizes.items()}))
