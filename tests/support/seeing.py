"""Runs a model's vision tower alone, and compares it with that of transformers."""

from contextlib import closing

import gguf
import numpy as np
import tiny_vision
import torch

from sluice.checkpoint import open_checkpoint
from sluice.vision import open_vision

CPU = torch.device("cpu")


def vision_of(model, mmproj=None):
    with closing(open_checkpoint(model)) as checkpoint:
        return open_vision(checkpoint, mmproj)


def finished(pieces):
    while True:
        try:
            next(pieces)
        except StopIteration as end:
            return end.value


def features_of(vision, image, device=CPU):
    """Return the embeddings and any DeepStack features, as `[layers, rows, hidden]`."""
    features = finished(vision.encode(vision.prepare(image), device))
    return torch.cat([features.embeddings[None], features.deepstack]).cpu()


def error_of(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


def assert_sees_as_transformers(vision, kind, image, tolerance=1e-5, device=CPU):
    picture, expected = vision.prepare(image), tiny_vision.reference_features(kind, image)
    assert [picture.text] == tiny_vision.reference_texts(kind, [image])
    assert picture.rows == picture.text.count(vision.placeholder) == expected.shape[1] <= vision.max_rows
    assert error_of(features_of(vision, image, device), expected) < tolerance


def write_gguf(path, keys, tensors):
    """`keys` include the architecture, and `tensors` are float arrays."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if key != "general.architecture" and not key.startswith("GGUF.") and value not in ([], None):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def contents(path):
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items()}
    return keys, {tensor.name: tensor.data for tensor in reader.tensors}


def rewritten(source, path, *, rename=lambda name: name, keys=(), tensors=()):
    """Copy a GGUF of floats with some changes. None takes a key or a tensor out."""
    own_keys, own = contents(source)
    own = {rename(name): tensor for name, tensor in own.items()} | dict(tensors)
    return write_gguf(path, own_keys | dict(keys), {name: own[name] for name in own if own[name] is not None})
