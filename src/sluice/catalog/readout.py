"""Tells embedding models and rerankers from models that write text, and reads how each makes its result."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sluice.catalog.files import read_json, read_json_value
from sluice.errors import ModelError
from sluice.util.fields import REDOWNLOAD, Fields

Task = Literal["generate", "embed", "rerank"]

MODULES, LIMITS = "modules.json", "sentence_bert_config.json"  # These files are sentence-transformers'.
ENCODER_TYPES = frozenset({"bert", "xlm-roberta", "nomic_bert"})
ENCODER_ARCHITECTURES = frozenset({"bert", "nomic-bert", "gemma-embedding"})
DECODER = "qwen3"  # This is the one family of decoders that may embed or rerank.
OTHER_POOLING = "choose a model that pools by the mean, the first token or the last"
POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "first", "lasttoken": "last"}
POOLING_NAMES = {"mean": "mean", "cls": "first", "lasttoken": "last"}
GGUF_POOLINGS, GGUF_RANK = {1: "mean", 2: "first", 3: "last"}, 4
# A Qwen3 reranker has the config of a model that writes text, and early GGUFs state no pooling.
_QWEN_NAME = re.compile(r"qwen3[-_ ]?(embedding|reranker)", re.IGNORECASE)


@dataclass(frozen=True)
class Readout:
    task: Task
    pooling: str  # mean, first or last
    normalize: bool = False
    limit: int | None = None  # the most tokens in an input, if that is stated apart from the config
    lowercase: bool = False
    dense: tuple[Path, ...] = ()  # the folders of the matrices that follow the pooling

    def context(self, longest: int) -> int:
        return min(longest, self.limit or longest)


def task_of(readout: Readout | None) -> Task:
    return readout.task if readout else "generate"


def states_encoder(stated: Fields) -> bool:
    kind = stated.text("model_type", "")
    return kind in ENCODER_TYPES or (
        kind == "gemma3_text" and bool(stated.get("use_bidirectional_attention"))
    )


def implied_readout(folder: Path, stated: Fields) -> Readout | None:
    """Go by the config and the folder's name. Without a list of modules, an encoder pools by the mean."""
    encodes = states_encoder(stated)
    if not encodes and stated.get("model_type") != DECODER:
        return None
    if any(name.endswith("SequenceClassification") for name in stated.array("architectures", str, [])):
        if len(stated.section("id2label").values) > 1:
            raise stated.unsupported("id2label", "choose a reranker, which has one label")
        return Readout("rerank", "first" if encodes else "last")
    named = folder.parent.parent if folder.parent.name == "snapshots" else folder.absolute()
    return Readout("embed", "mean") if encodes else _named_qwen(named.name)


def folder_readout(folder: Path, stated: Fields) -> Readout | None:
    """Return None for a model that writes text."""
    readout = implied_readout(folder, stated)
    modules = listed_modules(folder) if readout or stated.get("model_type") == DECODER else []
    if modules and task_of(readout) != "rerank":
        scores = stated.get("model_type") == DECODER and modules[-1][0] == "LogitScore"
        readout = Readout("rerank", "last") if scores else _of_modules(folder, modules)
    if readout is None:
        return None
    limits = read_json(folder / LIMITS, optional=True)
    longest = read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    limit = limits.integer("max_seq_length", 0) or (longest if type(longest) is int and longest > 0 else None)
    return replace(readout, limit=limit, lowercase=limits.flag("do_lower_case", False))


def gguf_readout(metadata: Fields, tensors: Container[str] = ()) -> Readout | None:
    """Return None for a model that writes text. Only Ollama's files say whether vectors are normalized."""
    name = metadata.text("general.architecture")
    stated = metadata.under(name)
    if name not in (*ENCODER_ARCHITECTURES, DECODER, "gemma3"):
        return None
    pooling = stated.integer("pooling_type", 0, low=0, high=GGUF_RANK)
    named = _named_qwen(metadata.text("general.name", "")) if name == DECODER else None
    if name not in ENCODER_ARCHITECTURES and not pooling:
        return named
    if pooling == GGUF_RANK or "cls.output.weight" in tensors or task_of(named) == "rerank":
        return Readout("rerank", "last" if name == DECODER else "first")
    return Readout("embed", GGUF_POOLINGS.get(pooling, "mean"), stated.flag("normalize_embeddings", True))


def listed_modules(folder: Path) -> list[tuple[str, Path]]:
    """List the class and the folder of each module, in the order in which they run."""
    path = folder / MODULES
    listed = read_json_value(path) if path.exists() else []
    if type(listed) is not list or not all(type(each) is dict for each in listed):
        raise ModelError(f"{path} does not hold a list of modules; {REDOWNLOAD}")
    modules = []
    for module in (Fields(str(path), each) for each in listed):
        if not re.fullmatch(r"(\w[\w.-]*)?", module.text("path", "")):
            raise module.invalid("path", "the name of a folder beside it")
        modules.append((module.text("type").rpartition(".")[2], folder / module.text("path", "")))
    return modules


def _named_qwen(name: str) -> Readout | None:
    if not (match := _QWEN_NAME.search(name)):
        return None
    return Readout("rerank", "last") if match[1].lower() == "reranker" else Readout("embed", "last", True)


def _of_modules(folder: Path, modules: list[tuple[str, Path]]) -> Readout:
    kinds = " ".join(kind for kind, _ in modules)
    if not re.fullmatch(r"Transformer Pooling( Dense)*( Normalize)?", kinds):
        raise ModelError(
            f"{folder / MODULES} lists the modules {kinds!r:.120}, which Sluice does not run; "
            "choose a model that gives one dense vector for each text"
        )
    stated = read_json(modules[1][1] / "config.json")
    stated.only("pooling_mode", *POOLING_NAMES)
    flags = [key for key in stated.values if key.startswith("pooling_mode_") and stated.get(key)]
    poolings = {POOLING_FLAGS.get(key.removeprefix("pooling_mode_"), "") for key in flags}
    poolings = {POOLING_NAMES[stated.text("pooling_mode")]} if "pooling_mode" in stated else poolings
    if len(poolings) != 1 or "" in poolings:
        raise ModelError(f"{stated.source} asks for a pooling that Sluice does not run; {OTHER_POOLING}")
    dense = tuple(path for kind, path in modules if kind == "Dense")
    return Readout("embed", poolings.pop(), kinds.endswith("Normalize"), dense=dense)
