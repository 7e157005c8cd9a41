#!/usr/bin/env python3
"""Measure how fast Sluice embeds passages of mixed length, beside llama.cpp and sentence-transformers.

    python benchmarks/embeddings.py --llama-bin llama.cpp/build/bin
    python benchmarks/embeddings.py random-bge-large --device cuda

On the CPU, Sluice and llama.cpp read the same Q8_0 file, which llama.cpp's converter writes, and
sentence-transformers runs in float32. On a card, Sluice and sentence-transformers both run the folder in
float16. The model random-bge-large has that shape with random weights, and needs no download.

Each rival gets the best of several batch sizes. Loading is not counted, and neither is llama.cpp's
tokenizing. A rival that is not installed is left out.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import sluice
from sluice.catalog.names import pulled
from sluice.system import default_threads

FLOORS = {"cpu": 2, "cuda": 1.5}  # Sluice must be this many times as fast as each rival.
TEXT = Path(__file__).parents[1] / "tests/data/sample.txt"
FEWEST_WORDS, MOST_WORDS = 8, 160  # The longest passage then fits MiniLM's 256 tokens.
LLAMA_BATCHES, TORCH_BATCHES = (256, 512, 2048), {"cpu": (8, 32), "cuda": (32, 64, 128, 256)}
CHECKED = {"cpu": None, "cuda": 32}  # the passages for which the CPU computes exact vectors
RANDOM = "random-bge-large"
BGE_LARGE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
    "vocab_size": 30522,
}

Run = Callable[[], tuple[float, np.ndarray]]  # It returns the seconds and the vectors.


def passages(count: int) -> list[str]:
    words, chooser = TEXT.read_text(encoding="utf-8").split(), random.Random(0)
    lengths = (chooser.randint(FEWEST_WORDS, MOST_WORDS) for _ in range(count))
    return [
        " ".join(words[(at := chooser.randrange(len(words) - length)) : at + length]) for length in lengths
    ]


def write_random(folder: Path) -> Path:
    """Write BGE-large's shape. Its vocabulary has the passages' words, as the real one has most of them."""
    import tokenizers
    import transformers

    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig.from_dict(BGE_LARGE)).half().save_pretrained(folder)
    words = re.findall(r"[^\W_]+|\S", TEXT.read_text(encoding="utf-8").lower())
    tokens = list(dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
    tokens += [f"[unused{number}]" for number in range(BGE_LARGE["vocab_size"] - len(tokens))]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizers.BertWordPieceTokenizer(vocabulary).save(str(folder / "tokenizer.json"))
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "model_max_length": 512},
        "1_Pooling/config.json": {
            "word_embedding_dimension": BGE_LARGE["hidden_size"],
            "pooling_mode_cls_token": True,
            "pooling_mode_mean_tokens": False,
        },
        "modules.json": [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (kind, path) in enumerate(modules.items())
        ],
    }
    for path in modules.values():
        (folder / path).mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return folder


def timed(embed: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    start, vectors = time.perf_counter(), embed()
    return time.perf_counter() - start, vectors


def output_of(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"error: {command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def llama_cpp(program: Path, model: Path, texts: Path, threads: int, batch: int) -> tuple[float, np.ndarray]:
    """Its log may lose its end, so the time comes from when each batch starts, and only whole rows count."""
    sizes = "-t", threads, "-c", batch, "-b", batch, "-ub", batch
    options = "--no-escape", "--embd-output-format", "array", "--log-timestamps", "-lv", "4"
    done = output_of(program, "-m", model, "-f", texts, *sizes, *options)
    batches = np.array(
        re.findall(r"(\d+)\.(\d+)\.(\d+)\.(\d+) I batch_decode: n_tokens = (\d+)", done.stderr), int
    )
    if len(batches) < 2:
        sys.exit("error: llama.cpp logged under two batches; give more --passages")
    starts, tokens = batches[:, :4] @ (60, 1, 1e-3, 1e-6), batches[:, 4]
    rows = list(map(json.loads, re.findall(r"\[[^][]+\]", done.stdout)))
    return (starts[-1] - starts[0]) * tokens.sum() / tokens[:-1].sum(), np.array(rows, np.float32)


def sentence_transformers(folder: Path, texts: list[str], threads: int, device: str) -> dict[str, Run]:
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(str(folder), device=device)
    encode = partial(
        (model.half() if device == "cuda" else model.float()).encode, texts, normalize_embeddings=True
    )
    return {
        f"sentence-transformers, {size} texts a batch": partial(timed, partial(encode, batch_size=size))
        for size in TORCH_BATCHES[device]
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", choices=list(FLOORS), default="cpu")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--llama-bin", type=Path, help="the folder with llama-embedding")
    parser.add_argument("--llama-source", type=Path, default=Path(sys.prefix, "llama.cpp"))
    given = parser.parse_args()
    if given.llama_bin and given.device == "cuda":
        parser.error("llama.cpp is measured only on the CPU; leave --llama-bin out")
    texts = passages(given.passages)

    with tempfile.TemporaryDirectory() as scratch:
        if given.model == RANDOM:
            folder = write_random(Path(scratch, RANDOM))
        else:
            folder = Path(given.model) if Path(given.model).is_dir() else pulled(given.model).path
        file, listed = Path(scratch, "model.gguf"), Path(scratch, "passages.txt")
        if given.device == "cpu":
            converter = given.llama_source / "convert_hf_to_gguf.py"
            output_of(sys.executable, converter, folder, "--outtype", "q8_0", "--outfile", file)
        listed.write_text("\n".join(texts), encoding="utf-8")
        with sluice.Engine(folder, device="cpu", threads=given.threads) as engine:
            exact = engine.embed(texts[: CHECKED[given.device]], normalize=True).vectors
        model = file if given.device == "cpu" else folder
        with sluice.Engine(model, device=given.device, threads=given.threads) as engine:
            tokens = engine.embed(texts).tokens
            print(f"{len(texts):,} passages, {tokens:,} tokens; {engine.description}")
            runs: dict[str, Run] = {
                "Sluice": partial(timed, lambda: engine.embed(texts, normalize=True).vectors)
            }
            for size in LLAMA_BATCHES if given.llama_bin else ():
                run = partial(
                    llama_cpp, given.llama_bin / "llama-embedding", file, listed, given.threads, size
                )
                runs[f"llama.cpp, {size} tokens a batch"] = run
            if find_spec("sentence_transformers"):
                runs |= sentence_transformers(folder, texts, given.threads, given.device)
            rounds = [{name: run() for name, run in runs.items()} for _ in range(given.repeats)]

    seconds = {name: float(np.median([each[name][0] for each in rounds])) for name in runs}
    print(f"\n{'':44}{'Seconds':>8}{'Tokens/s':>10}  Least cosine with float32")
    for name, taken in seconds.items():
        vectors = rounds[0][name][1][: len(exact)]
        cosine = (vectors * exact[: len(vectors)]).sum(1).min()
        print(f"{name:44}{taken:8.3f}{tokens / taken:10,.0f}  {cosine:.5f}")
    for rival in ("llama.cpp", "sentence-transformers"):
        if own := [taken for name, taken in seconds.items() if name.startswith(rival)]:
            ratio = min(own) / seconds["Sluice"]
            print(f"{ratio:.2f} times as fast as {rival}; the floor is {FLOORS[given.device]}.")
        elif given.device == "cpu" or rival != "llama.cpp":
            print(f"{rival} was not measured.")


if __name__ == "__main__":
    main()
