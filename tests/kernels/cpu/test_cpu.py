"""Guarantees that only the CPU back end makes. test_ops.py compares its ops with the reference."""

import dataclasses
import itertools
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import backends
import pytest
import torch
from kernel_operands import PLAIN, cache_of, held_by, random_weight, step_tables
from random_blocks import HALVES
from sanitizer import SANITIZED

from sluice.errors import DeviceError
from sluice.kernels.cache import KV_FORMATS
from sluice.kernels.cpu import backend as cpu
from sluice.kernels.cpu.backend import CpuBackend, supported_isas
from sluice.kernels.operands import AttentionSpec, Flag, Limits, SamplerState, Setting
from sluice.kernels.step import PAGE_TOKENS, Span
from sluice.quant.formats import FORMATS, Q8_0
from sluice.quant.weight import Weight
from sluice.system.processors import detect_cpu

LIMITS = Limits(
    rows=600,
    outputs=8,
    context=2048,
    width=2048,
    matrix_elements=0,
    heads=8,
    head_size=64,
    vocabulary=50_000,
    hidden_size=2048,
)
INTEGER = [name for name in FORMATS if name not in (*PLAIN, "FP8")]
SCALES = {"IQ1_M": range(49, 56, 2), "MXFP4": range(1), "NVFP4_64": range(4), "NVFP4_256": range(4)}
needs_proc = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's /proc")


@pytest.fixture
def start():
    """Creates reserved back ends, and closes them after the test."""
    torch.manual_seed(0)
    with ExitStack() as stack:

        def create(threads=3, isa=None):
            created = stack.enter_context(closing(CpuBackend(threads, isa)))
            created.reserve(LIMITS)
            return created

        yield create


@pytest.fixture(params=backends.ISAS)
def backend(request, start):
    if request.param not in supported_isas():
        pytest.skip(f"this processor lacks {request.param}")
    return start(isa=request.param)


def filled_weight(name, rows, columns, byte):
    """Return a weight whose bytes all equal `byte`, except for the floating-point scales."""
    blocks = random_weight(name, rows, columns).read().view(-1, FORMATS[name].block_bytes)
    kept = [offset + at for offset, _ in HALVES.get(name, ()) for at in (0, 1)] + list(SCALES.get(name, ()))
    filled = torch.full_like(blocks, byte)
    filled[:, kept] = blocks[:, kept]
    return Weight.from_blocks(FORMATS[name], filled.view(rows, -1))


def multiply(ops, x, matrix):
    out = torch.full((len(x), matrix.rows), torch.nan)
    ops.record(lambda: ops.linear(x, [matrix], out))()
    return out


def step_of(*spans):
    return step_tables(backends.create("reference"), LIMITS, *spans)


def embed(ops, table, tokens):
    step = step_of(Span(tokens, 0, range(len(tokens))))
    out = torch.empty(len(tokens), table.columns)
    ops.record(lambda: ops.embed(table, step, torch.zeros(1, dtype=torch.int32), out))()
    return out


def test_the_best_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv(cpu.ISA_VARIABLE, raising=False)
    names = supported_isas()
    assert names == [name for name in cpu.ISA_TITLES if name in names] and names[-1] == "portable"
    assert CpuBackend(1).isa == names[0]


@pytest.mark.skipif(
    "avx2" not in detect_cpu().features or "neon" in supported_isas(), reason="needs Linux on x86"
)
def test_the_instruction_sets_are_those_that_linux_lists():
    needs = {"avx2": "avx2", "avxvnni": "avx_vnni", "avx512": "avx512_vnni"}
    listed = {name for name, flag in needs.items() if flag in detect_cpu().features}
    assert set(supported_isas()) & needs.keys() == listed


def test_the_environment_names_an_instruction_set(monkeypatch):
    monkeypatch.setenv(cpu.ISA_VARIABLE, " Portable")
    assert CpuBackend(2).description == "CPU, portable, 2 threads"
    assert CpuBackend(2, supported_isas()[0]).isa == supported_isas()[0]


@pytest.mark.parametrize(("name", "reason"), [("sse9", "is no instruction set"), ("avx512", "cannot run")])
def test_an_unusable_instruction_set_is_refused(monkeypatch, name, reason):
    monkeypatch.setattr(cpu, "supported_isas", lambda: ["avx2", "portable"])
    monkeypatch.setenv(cpu.ISA_VARIABLE, name)
    with pytest.raises(DeviceError, match=f"SLUICE_CPU_ISA is '{name}'.*{reason}.*use avx2 or portable"):
        CpuBackend(1)


@pytest.mark.parametrize("name", FORMATS)
def test_every_row_decodes_as_the_reference_does(backend, name, monkeypatch):
    monkeypatch.setattr(cpu, "STAGING_BYTES", 1)  # the matrix then loads in two pieces
    weight = random_weight(name, 37, 1048 if name in PLAIN else 1280)
    rows = embed(backend, backend.load_matrix(weight), list(range(37)))
    torch.testing.assert_close(rows, weight.decode(), rtol=1e-6, atol=1e-7)


def test_every_float16_is_read_and_written_exactly(backend):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(256, 256)
    table = backend.load_matrix(Weight.from_blocks(FORMATS["F16"], halves.view(torch.uint8)))
    values = embed(backend, table, list(range(256)))
    torch.testing.assert_close(values, halves.float(), rtol=0, atol=0, equal_nan=True)

    ties = (values + values.roll(1, 1)) / 2
    values = torch.cat([values, ties, values * 1.0004]).view(-1, 1536)
    qkv = torch.cat([torch.zeros(len(values), 2 * 1536), values], 1)
    cache = cache_of(backend, torch.zeros(2, 2, 6, PAGE_TOKENS, 256))
    spec = AttentionSpec(6, 6, 256, 1.0, torch.zeros(len(values), 2, 8))
    step = step_of(Span([0] * len(values), 0, [0, 1]))
    backend.record(lambda: backend.attention(qkv, spec, cache, step, torch.empty_like(values)))()
    written = held_by(cache).half()[:, 1].transpose(1, 2).reshape(values.shape)
    torch.testing.assert_close(written, values.half(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "at", "left_out"),
    [("FP8", 7, (0x7F, 0xFF)), ("MXFP4", 0, (0, 1)), ("NVFP4", 2, ()), ("TQ1_0", 40, ()), ("TQ1_0", 49, ())],
)
def test_every_value_of_a_byte_that_takes_arithmetic_to_read(backend, name, at, left_out):
    values = [value for value in range(256) if value not in left_out]
    blocks = random_weight(name, len(values), FORMATS[name].block_size).read()
    blocks[:, at] = torch.tensor(values)
    weight = Weight.from_blocks(FORMATS[name], blocks)
    rows = embed(backend, backend.load_matrix(weight), list(range(len(values))))
    assert torch.equal(rows, weight.decode())


@pytest.mark.parametrize("name", FORMATS)
def test_zero_bytes_give_zero(backend, name):
    zeros = Weight.from_blocks(FORMATS[name], torch.zeros_like(random_weight(name, 16, 256).read()))
    assert not multiply(backend, torch.randn(1, 256), backend.load_matrix(zeros)).any()


@pytest.mark.parametrize("name", INTEGER)
def test_extreme_codes_do_not_overflow(backend, name):
    """Activations of ±1 quantize to the largest int8 codes, with no rounding."""
    weights = [filled_weight(name, 4, 256, byte) for byte in (0x00, 0x77, 0x7F, 0x80, 0xFF)]
    blocks = torch.cat([weight.read() for weight in [*weights, random_weight(name, 44, 256)]])
    weight = Weight.from_blocks(FORMATS[name], blocks)
    matrix, decoded = backend.load_matrix(weight), weight.decode()
    for tokens in (2, 8):
        x = torch.tensor([[1.0], [-1.0]]).repeat(tokens // 2, 256)
        torch.testing.assert_close(multiply(backend, x, matrix), x @ decoded.T, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_does_not_depend_on_its_neighbours(backend, name):
    matrix, x = backend.load_matrix(random_weight(name, 70, 1280)), torch.randn(13, 1280)
    together = multiply(backend, x, matrix)
    for count in range(1, 12):
        assert torch.equal(multiply(backend, x[:count], matrix), together[:count])


@pytest.mark.parametrize("name", ["Q8_0", "BF16"])
def test_thread_count_and_row_block_size_do_not_change_a_matmul(start, name):
    weight, x = random_weight(name, 2100, 544), torch.randn(LIMITS.rows, 544)
    first, *others = (multiply(ops, x, ops.load_matrix(weight)) for ops in map(start, (1, 2, 40)))
    want = x @ weight.decode().T
    assert ((first - want).norm(dim=1) / want.norm(dim=1)).max() < 0.02
    assert all(torch.equal(first, other) for other in others)


def test_zeros_stay_zero_and_broken_activations_stay_in_their_row(backend):
    x = torch.randn(4, 64)
    x[0], x[1, 40], x[2, 7] = 0, torch.nan, torch.inf
    out = multiply(backend, x, backend.load_matrix(random_weight("Q8_0", 16, 64)))
    assert not out[0].any()
    assert not out[1:3].isfinite().any()
    assert out[3].isfinite().all()


@pytest.mark.parametrize("threads", [1, 40])
@pytest.mark.parametrize(("past", "count", "window"), [(1900, 1, 0), (1500, 20, 0), (1000, 9, 300)])
def test_attention_however_the_keys_are_split(start, threads, past, count, window):
    cache, qkv = torch.randn(32, 2, 2, PAGE_TOKENS, 64).half(), torch.randn(count, 12 * 64)
    spec = AttentionSpec(8, 2, 64, 0.3, torch.rand(LIMITS.context, 2, 20), window=window)
    step = step_of(Span([0] * count, past, torch.randperm(32).tolist()))

    def attend(ops):
        out = torch.empty(count, 8 * 64)
        ops.record(lambda: ops.attention(qkv.clone(), spec, cache_of(ops, cache), step, out))()
        return out

    torch.testing.assert_close(
        attend(start(threads)), attend(backends.create("reference")), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(("past", "window"), [(500, 0), (4590, 0), (4080, 1100), (9200, 5000)])
@pytest.mark.parametrize("format", KV_FORMATS)
def test_neither_prefill_chunks_nor_threads_change_a_prompts_attention(backend, start, format, past, window):
    count, pages = 40, torch.randperm(150).tolist()
    cache, qkv = torch.randn(len(pages), 2, 1, PAGE_TOKENS, 16).half(), torch.randn(count, 5 * 16)
    spec = AttentionSpec(
        3, 1, 16, 0.5, torch.rand(past + count, 2, 8), window=window, sinks=torch.arange(3.0) * 5
    )

    def attend(ops, *ends):
        kv_entries = cache_of(ops, cache, KV_FORMATS[format])
        inputs, out = qkv.clone(), torch.empty(count, 3 * 16)
        for first, end in itertools.pairwise([0, *ends, count]):
            span = Span([0] * (end - first), past + first, pages)
            step = step_tables(ops, dataclasses.replace(LIMITS, context=len(pages) * PAGE_TOKENS), span)
            ops.record(partial(ops.attention, inputs[first:end], spec, kv_entries, step, out[first:end]))()
        return out

    whole = attend(start(1, backend.isa))
    slack = 1e-4 if format == "f16" else 0.05  # a code may round the other way
    torch.testing.assert_close(whole, attend(backends.create("reference")), rtol=0, atol=slack)
    assert torch.equal(attend(backend, 2, 12, 18, 37), whole)
    assert torch.equal(attend(start(8, backend.isa), 17), whole)


@pytest.mark.parametrize("spread", [0.01, 3, 60])
def test_sampling_from_flat_and_peaked_logits(backend, spread):
    cuts = [(0, 1), (40, 1), (5000, 1), (0, 0.5), (0, 0.99), (40, 0.9), (5000, 0.1), (10**6, 1)]
    settings = torch.zeros(len(cuts), len(Setting))
    settings[:, Setting.TEMPERATURE] = 0.8
    settings[:, [Setting.TOP_K, Setting.TOP_P]] = torch.tensor(cuts)
    logits, last = (
        torch.randn(len(cuts), LIMITS.vocabulary) * spread,
        torch.zeros(len(cuts), dtype=torch.int32),
    )
    state = SamplerState(settings, torch.arange(len(cuts)), torch.zeros_like(logits), logits.int(), last)

    def draw(ops, past):
        step = step_of(*(Span([0], past, [0], slot=slot) for slot in range(len(cuts))))
        out = torch.empty_like(last)
        ops.record(lambda: ops.sample(logits.clone(), step, state, None, out))()
        return out.tolist()

    reference = backends.create("reference")
    assert [draw(backend, past) for past in range(4)] == [draw(reference, past) for past in range(4)]


def test_no_task_is_lost_or_repeated_with_many_threads_and_callers(start):
    ops, x = start(24), torch.ones(1, 8)
    matrix = ops.load_matrix(Weight.from_blocks(FORMATS["F32"], torch.ones(1000, 8).view(torch.uint8)))
    total = torch.zeros(1, 1000)
    recording = ops.record(lambda: [ops.linear(x, [matrix], total, accumulate=True) for _ in range(100)])

    def replay():
        for _ in range(5):
            recording()
            time.sleep(0.01)  # the workers fall asleep

    callers = [threading.Thread(target=replay) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert total.unique().tolist() == [8 * 100 * 5 * 3]


def thread_states(ids):
    return {(Path("/proc/self/task") / id / "stat").read_text().rpartition(")")[2].split()[0] for id in ids}


def thread_ids():
    return {task.name for task in Path("/proc/self/task").iterdir()}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@needs_proc
def test_threads_start_at_reserve_sleep_when_idle_and_end_at_close():
    before = thread_ids()
    ops = CpuBackend(5)
    assert ops.scratch_bytes(LIMITS) > 0
    assert thread_ids() <= before
    ops.reserve(LIMITS)
    workers = thread_ids() - before
    assert len(workers) == 4
    recording = ops.record(lambda: ops.signal(ops.allocate_shared(len(Flag))))
    assert eventually(lambda: thread_states(workers) == {"S"})
    ops.close()
    assert eventually(lambda: not workers & thread_ids())
    with pytest.raises(RuntimeError, match="closed"):
        recording()


def is_mapped(address):
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(low, 16) <= address < int(high, 16) for low, high in ranges)


@needs_proc
@pytest.mark.skipif(SANITIZED, reason="the sanitizer holds freed memory back")
def test_weights_take_their_own_size_and_are_returned_to_the_system(start):
    ops, weight = start(), random_weight("Q4_K", 4096, 2048)
    matrix = ops.load_matrix(weight)
    assert matrix.data.nbytes == ops.matrix_bytes(weight) == weight.nbytes
    address = matrix.data.data_ptr()
    ops.close()
    assert is_mapped(address)
    del matrix
    assert not is_mapped(address)


def test_a_program_can_exit_in_the_middle_of_a_replay():
    program = f"""
import threading, time
from sluice.kernels.cpu.backend import CpuBackend, Limits
ops = CpuBackend(3)
ops.reserve({LIMITS!r})
flags = ops.allocate_shared(3)
recording = ops.record(lambda: (ops.signal(flags), ops.wait(flags, 0.001)))
def replay():
    while True:
        recording()
threading.Thread(target=replay, daemon=True).start()
while flags[0] < 3:
    time.sleep(0.001)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(2, 32), "matrix of 32 columns"),
        (torch.zeros(2, 64).half(), "not torch.float16"),
        (torch.zeros(64, 2).T, "contiguous"),
        (torch.zeros(LIMITS.rows + 1, 64), "exceeds"),
    ],
)
def test_unfit_operands_are_refused(start, x, message):
    ops = start()
    with pytest.raises(ValueError, match=message):
        multiply(ops, x, ops.load_matrix(random_weight("Q8_0", 16, 64)))


def test_a_token_beyond_the_table_is_refused(start):
    ops = start()
    with pytest.raises(IndexError, match="token 16 "):
        embed(ops, ops.load_matrix(random_weight("Q8_0", 16, 64)), [3, 16])


def test_a_format_without_a_decoder_is_refused(start):
    weight = dataclasses.replace(random_weight("Q8_0", 16, 64), format=dataclasses.replace(Q8_0, name="Q9"))
    with pytest.raises(ValueError, match="no decoder for Q9"):
        start().load_matrix(weight)
