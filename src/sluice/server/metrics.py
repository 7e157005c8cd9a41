"""Prometheus metrics. They are updated when a request ends or read at a scrape, never once per token."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from sluice.kernels.offload.usage import Tiers
from sluice.server.models.pool import ModelPool
from sluice.server.models.resident import Resident
from sluice.server.recovery import Recovery
from sluice.server.runs import Run

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_STATUS_GAUGES = {
    "running": ("sequences_running", "Sequences in the batch"),
    "waiting": ("sequences_waiting", "Sequences waiting for the batch"),
    "max_batch": ("max_batch", "Sequences that may run at once"),
    "total_pages": ("kv_pages", "Pages of the KV cache"),
    "used_pages": ("kv_pages_used", "Pages in use, cached prefixes included"),
    "held_pages": ("kv_pages_held", "Pages that sequences hold"),
    "held_states": ("states_held", "Recurrent states that sequences hold"),
    "ram_pages": ("kv_pages_in_ram", "Pages in RAM beside a card"),
    "ram_states": ("states_in_ram", "Recurrent states in RAM beside a card"),
}
_STATUS_COUNTERS = {
    "preemptions": ("preemptions", "Sequences put back to wait"),
    "spilled_pages": ("kv_pages_spilled", "Pages moved from VRAM to RAM"),
    "restored_pages": ("kv_pages_restored", "Pages moved back to VRAM"),
}
_TRAFFIC_COUNTERS = {
    "moved_bytes": ("pcie_moved_bytes", "Bytes of weights moved from RAM to VRAM"),
    "computed_bytes": ("cpu_computed_bytes", "Bytes of weights that the CPU multiplied by for the GPU"),
    "needed_bytes": ("disk_needed_bytes", "Bytes of weights that were on disk alone when needed"),
    "read_bytes": ("disk_read_bytes", "Bytes read from disk"),
    "read_seconds": ("disk_read_seconds", "Time during which some read was under way"),
    "prefetches": ("prefetches", "Experts read before their router had chosen"),
    "used_prefetches": ("prefetches_used", "Prefetched experts that were then chosen"),
}


def _health(recovery: Recovery) -> Iterator[Metric]:
    yield GaugeMetricFamily("sluice_engine_up", "0 while the engine is down", recovery.check() is None)
    yield CounterMetricFamily("sluice_engine_failures", "Failures of the engine", recovery.failures)
    loads = CounterMetricFamily("sluice_engine_reloads", "Loads after a failure", labels=["outcome"])
    loads.add_metric(["loaded"], recovery.loads)
    loads.add_metric(["failed"], recovery.failed_loads)
    yield loads


def _read(
    source: object, family: Callable[..., Metric], fields: dict[str, tuple[str, str]]
) -> Iterator[Metric]:
    for field, (name, meaning) in fields.items():
        yield family(f"sluice_{name}", meaning, getattr(source, field))


def _tiers(tiers: Tiers) -> Iterator[Metric]:
    sizes = GaugeMetricFamily("sluice_weight_bytes", "Weights that a tier has room for", labels=["tier"])
    choices = CounterMetricFamily(
        "sluice_expert_choices", "Routers' choices, by where the expert was", labels=["tier"]
    )
    for family, figures in ((sizes, tiers.weight_bytes), (choices, tiers.traffic.choices)):
        for tier, figure in asdict(figures).items():
            family.add_metric([tier], figure)
        yield family
    yield from _read(tiers.traffic, CounterMetricFamily, _TRAFFIC_COUNTERS)
    if tiers.reader:
        yield InfoMetricFamily("sluice_disk_reader", "How the disk is read", {"method": tiers.reader})


def _of_model(resident: Resident) -> list[Metric]:
    status = resident.engine.status()
    return [
        *_health(resident.recovery),
        *_read(status, GaugeMetricFamily, _STATUS_GAUGES),
        *_read(status, CounterMetricFamily, _STATUS_COUNTERS),
        *_tiers(resident.engine.tiers()),
    ]


def labelled(families: list[Metric], **labels: str) -> list[Metric]:
    for family in families:
        family.samples = [sample._replace(labels=sample.labels | labels) for sample in family.samples]
    return families


def merged(groups: Iterable[list[Metric]]) -> list[Metric]:
    """Join the samples of the families that have the same name."""
    families: dict[str, Metric] = {}
    for family in (each for group in groups for each in group):
        if families.setdefault(family.name, family) is not family:
            families[family.name].samples += family.samples
    return list(families.values())


@dataclass(frozen=True)
class _Collected(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def as_text(families: list[Metric]) -> bytes:
    return generate_latest(_Collected(families))


class Metrics:
    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.due = Gauge("sluice_answers_due", "Answers admitted and not ended", registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"sluice_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"sluice_{name}_seconds", meaning, registry=registry, buckets=_SECONDS)

        self._requests = counter("http_requests", "Responses begun", "route", "status")
        self._answers = counter("answers", "Answers ended", "finish_reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included")
        self._cached = counter("cached_tokens", "Prompt tokens that were not recomputed")
        self._compressed = counter("compressed_tokens", "Prompt tokens of requests that were compressed")
        self._kept = counter("kept_tokens", "Tokens that compression kept of those")
        self._generated = counter("generated_tokens", "Tokens generated")
        self._decode_tokens = counter(
            "decode_tokens", "Tokens after each answer's first, a stop token included"
        )
        self._decode_steps = counter("decode_steps", "Steps that gave those, counted for each answer")
        self._first_token = seconds("time_to_first_token", "From submission to an answer's first token")
        self._per_token = seconds("time_per_token", "An answer's mean time between tokens")

    def collect(self) -> list[Metric]:
        """Where several models are served, the figures of each loaded one have its name as a label."""
        pool = self._pool
        models = (
            _of_model(each) if pool.models.only else labelled(_of_model(each), model=each.served.name)
            for each in pool.residents
        )
        return [
            *self._registry.collect(),
            CounterMetricFamily("sluice_model_loads", "Models loaded for a request", pool.loads),
            CounterMetricFamily("sluice_model_unloads", "Models unloaded", pool.unloads),
            *merged(models),
        ]

    def count_response(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_prompt(self, tokens: int) -> None:
        self._prompt.inc(tokens)

    def count_run(self, run: Run) -> None:
        usage = run.usage
        self._prompt.inc(usage.prompt)
        self._cached.inc(usage.cached)
        if usage.kept is not None:
            self._compressed.inc(usage.prompt)
            self._kept.inc(usage.kept)
        for choice, generation in enumerate(run.generations):
            end = run.ends.get(choice)
            self._answers.labels(
                "error" if end and end.error else end.finish_reason if end else "cancelled"
            ).inc()
            self._generated.inc(end.tokens if end else len(generation.token_ids))
            steps = max(generation.steps - 1, 0)
            self._decode_steps.inc(steps)
            self._decode_tokens.inc(round(steps * (generation.tokens_per_step or 1)))
            if generation.ttft_s is not None:
                self._first_token.observe(generation.ttft_s)
            if speed := generation.decode_tok_s:
                self._per_token.observe(1 / speed)
