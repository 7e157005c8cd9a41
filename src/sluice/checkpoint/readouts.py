"""Completes the checkpoint of an embedding model or a reranker with what follows its layers."""

import warnings
from dataclasses import replace
from pathlib import Path

from sluice.catalog.files import read_json
from sluice.catalog.readout import Readout
from sluice.catalog.shards import CONFIG, SINGLE
from sluice.checkpoint.record import Checkpoint
from sluice.checkpoint.safetensors.header import read_entries
from sluice.checkpoint.weight_files import WeightFiles
from sluice.errors import ModelError
from sluice.kernels.encoding import Unary
from sluice.specs.config import EMBEDDING, OUTPUT
from sluice.specs.encoders import CLASSIFIER, POOLER, TOKEN_TYPES, EncoderConfig, Projection
from sluice.specs.transforms import Weights
from sluice.util.fields import REDOWNLOAD

SCORES = f"{CLASSIFIER}.weight"
GGUF_DENSE = ("dense_2", "dense_3", "dense.0", "dense.1")  # llama.cpp's names, and then Ollama's
ACTIVATIONS = {"Identity": Unary.NONE, "Tanh": Unary.TANH}


def with_readout(checkpoint: Checkpoint, readout: Readout | None, files: WeightFiles) -> Checkpoint:
    if readout is None:
        return checkpoint
    config, weights = checkpoint.config, dict(checkpoint.weights)
    config = replace(config, max_context=readout.context(config.max_context))
    if "score.weight" in weights:
        weights[SCORES] = weights.pop("score.weight")
    for name in weights.keys() & {SCORES, TOKEN_TYPES}:  # A GGUF may hold a matrix of one row as a vector.
        weights[name] = replace(weights[name], shape=(weights[name].rows, weights[name].columns))
    head = [_dense(folder, weights, files) for folder in readout.dense]
    output, scorer = weights.pop(OUTPUT, weights.get(EMBEDDING)), None
    if isinstance(config, EncoderConfig):
        if readout.task == "rerank":
            head = _classifier(checkpoint.name, weights, config)
        else:
            weights = {name: each for name, each in weights.items() if name.rpartition(".")[0] != POOLER}
            head = (
                head if isinstance(checkpoint.text, Path) else _gguf_dense(checkpoint.name, weights, config)
            )
        types = weights[TOKEN_TYPES].rows if TOKEN_TYPES in weights else int(config.post_norm)
        config = replace(config, head=tuple(head), token_types=types)
    elif readout.pooling != "last":
        raise ModelError(f"{checkpoint.name} is a decoder that does not pool by its last token; use another")
    elif readout.task == "rerank":
        scorer = weights.pop(SCORES, output)
    return replace(checkpoint, config=config, weights=weights, readout=readout, scorer=scorer)


def _dense(folder: Path, weights: Weights, files: WeightFiles) -> Projection:
    """Add the weights of one of sentence-transformers' dense modules."""
    stated = read_json(folder / CONFIG)
    stated.only("use_residual", False)
    unary = ACTIVATIONS.get(stated.text("activation_function", "Tanh").rpartition(".")[2])
    if unary is None:
        raise stated.unsupported("activation_function", f"choose a model with {' or '.join(ACTIVATIONS)}")
    for entry in read_entries([folder / SINGLE], files):
        weights[f"{folder.name}.{entry.name}"] = entry.weight()
    return Projection(f"{folder.name}.linear", stated.integer("out_features"), unary)


def _gguf_dense(name: str, weights: Weights, config: EncoderConfig) -> list[Projection]:
    head = [
        Projection(each, weights[key].rows) for each in GGUF_DENSE if (key := f"{each}.weight") in weights
    ]
    if not head and not config.post_norm:
        message = (
            f"{name} lacks EmbeddingGemma's dense layers, so its vectors differ from the published model's; "
            "convert it with --sentence-transformers-dense-modules"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return head


def _classifier(name: str, weights: Weights, config: EncoderConfig) -> list[Projection]:
    if SCORES not in weights or f"{CLASSIFIER}.bias" not in weights:
        raise ModelError(f"{name} is a reranker without its classifier; {REDOWNLOAD}")
    if (labels := weights[SCORES].rows) != 1:
        raise ModelError(f"{name} is a classifier with {labels} labels; choose a reranker, which has one")
    if f"{POOLER}.weight" not in weights:
        raise ModelError(
            f"{name} lacks the pooler that its scores pass through, which llama.cpp's converter drops; "
            "use the model's safetensors"
        )
    return [Projection(POOLER, config.hidden_size, Unary.TANH), Projection(CLASSIFIER, 1)]
