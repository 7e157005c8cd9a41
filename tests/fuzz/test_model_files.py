"""A damaged model either answers or is refused in one line. Nothing else is raised, and no kernel crashes."""

import hashlib
import json
import random
import shutil
import struct
from collections import Counter
from contextlib import closing
from pathlib import Path

import gguf
import pytest
import tiny_models
from conversions import converted
from mutations import damaged_bytes, damaged_document
from seeds import blaming, seeds

import sluice
from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import read_header

STREAM = Path(__file__).parents[1] / "data" / "stream-v1"
LATER = ["phi3", "ministral3", "glm4_moe_lite", "qwen3_next", "gemma4", "gpt_oss"]
VARIANTS = ["llama3", "qwen3_5_moe", "deepseek_v3", *LATER]
KINDS = gguf.GGUFValueType

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fuzz(model, damage, count):
    """`damage(choose)` rewrites the model, and says how."""
    outcomes = Counter()
    for seed in seeds(count):
        with blaming(seed, damage(random.Random(seed))):
            try:
                with sluice.Engine(model, device="cpu", threads=1, context=64, max_batch=1) as engine:
                    engine.generate("Hello", max_tokens=2)
                outcomes["answered"] += 1
            except sluice.SluiceError as error:
                assert not isinstance(error, sluice.DeviceError), "the engine ran it and failed"
                assert "\n" not in str(error) and "; " in str(error) and len(str(error)) < 1000
                outcomes["refused"] += 1
    print(dict(outcomes))
    assert len(outcomes) == 2 or outcomes.total() < count


@pytest.fixture(params=VARIANTS)
def gguf_file(request, tiny_pair, tmp_path):
    """Its path, bytes and header."""
    path = tiny_models.write_gguf(tiny_pair(request.param)[1], tmp_path / "model.gguf", "Q8_0")
    with closing(ModelFile(path)) as file:
        return path, path.read_bytes(), read_header(file)


def test_the_bytes_of_a_gguf_header(gguf_file):
    path, data, header = gguf_file
    vocabulary = range(data.index(b"tokenizer.ggml.tokens") + 60, data.index(b"tokenizer.ggml.eos_token_id"))
    places = [at for at in range(header.data_offset) if at not in vocabulary or at % 20 == 0]
    fuzz(path, lambda choose: path.write_bytes(damaged_bytes(choose, data, places)) and "bytes", 80)


def packed(value):
    """A value's GGUF type and bytes. What GGUF cannot hold becomes text."""
    if isinstance(value, list):
        kinds, items = zip(*map(packed, value), strict=True) if value else ([KINDS.INT64], [])
        return KINDS.ARRAY, struct.pack("<IQ", kinds[0], len(items)) + b"".join(items)
    if isinstance(value, bool):
        return KINDS.BOOL, bytes([value])
    if isinstance(value, int):
        return KINDS.INT64, (value % 2**64).to_bytes(8, "little")
    if isinstance(value, float):
        return KINDS.FLOAT64, struct.pack("<d", value)
    text = str(value).encode(errors="surrogatepass")
    return KINDS.STRING, struct.pack("<Q", len(text)) + text


def test_the_fields_of_a_gguf_header(gguf_file):
    path, data, header = gguf_file
    tensors = {entry.name: [*entry.shape[::-1], entry.ggml_type, entry.offset] for entry in header.tensors}

    def damage(choose):
        metadata, table = dict(header.metadata.values), tensors
        if choose.random() < 0.7:
            metadata, changes = damaged_document(choose, metadata)
        else:
            table, changes = damaged_document(choose, tensors)
        head = b"GGUF" + struct.pack("<IQQ", 3, len(table), len(metadata))
        for key, (kind, value) in zip(metadata, map(packed, metadata.values()), strict=True):
            head += packed(key)[1] + struct.pack("<I", kind) + value
        for name, numbers in table.items():
            whole = isinstance(numbers, list) and len(numbers) >= 2
            *shape, kind, offset = (packed(each)[1] for each in (numbers if whole else [0, numbers]))
            head += packed(name)[1] + struct.pack("<I", len(shape)) + b"".join(shape) + kind[:4] + offset
        path.write_bytes(head + bytes(-len(head) % 32) + data[header.data_offset :])
        return changes

    fuzz(path, damage, 80)


@pytest.mark.parametrize("variant", ["version 1", *LATER])
def test_a_manifest_with_the_right_checksum(tiny_model, tmp_path, variant):
    folder, unsigned = tmp_path / "model", "0" * 64
    if variant == "version 1":
        shutil.copytree(STREAM, folder)
    else:
        converted(tiny_model(variant), folder)
    manifest = json.loads((folder / "sluice.json").read_text()) | {"sha256": unsigned}

    def damage(choose):
        section = choose.choice([None, "config", "config", "tensors"])
        part, changes = damaged_document(choose, manifest[section] if section else manifest)
        text = json.dumps(manifest | {section: part} if section else part)
        (folder / "sluice.json").write_text(
            text.replace(unsigned, hashlib.sha256(text.encode()).hexdigest(), 1)
        )
        return changes

    fuzz(folder, damage, 200)


def test_the_bytes_of_a_manifest(tmp_path):
    """Its checksum leaves no damage unnoticed."""
    path = shutil.copytree(STREAM, tmp_path / "model") / "sluice.json"
    data = path.read_bytes()
    for seed in seeds(200):
        path.write_bytes(changed := damaged_bytes(random.Random(seed), data, range(len(data))))
        if changed.replace(b"\r", b"\n") != data:
            with blaming(seed, "bytes"), pytest.raises(sluice.ModelError, match=r"\A.*sluice\.json.*; .*\Z"):
                sluice.Engine(path.parent, device="cpu")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_safetensors_header_and_its_config(tiny_model, tmp_path, variant):
    folder = shutil.copytree(tiny_model(variant), tmp_path / "model")
    data, config = (
        (folder / "model.safetensors").read_bytes(),
        json.loads((folder / "config.json").read_text()),
    )
    end = 8 + int.from_bytes(data[:8], "little")
    table = json.loads(data[8:end])

    def damage(choose):
        in_config = choose.random() < 0.7
        changed, changes = damaged_document(choose, config if in_config else table)
        (folder / "config.json").write_text(json.dumps(changed if in_config else config))
        head = json.dumps(table if in_config else changed).encode()
        (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(head)) + head + data[end:])
        return changes

    fuzz(folder, damage, 40)
