#!/usr/bin/env python3
"""Measure what prompt compression loses, by retrieving facts from long prompts with real weights.

    python benchmarks/retrieval.py RESULTS.jsonl [--keep 0.2 0.05] [--characters 24000] [--documents 5]

Each question is answered from the whole document, from the compressed one, and from as many tokens of its
head and tail. Answers are appended to RESULTS as they come, and a run that was cut goes on from there. With
`--documents 0` it only prints their table.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from retrieval_cases import DOCUMENTS, KINDS, Case, Document, build_document, message
from retrieval_report import COMPRESSED, ENDS, WHOLE, Row, read_rows, tables

from sluice import Engine, Generation
from sluice.compress.spans import GAP
from sluice.compress.sparse_attention import DEFAULT_BUDGET

SCORER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct")
CONTEXT = 8192
ANSWER_TOKENS = 40  # the answer's length for each fact


class Reader:
    """A target model. Its compressor is watched for what it keeps, and shares scores with other targets."""

    def __init__(self, engine: Engine, block_budget: int | None, scores: dict[Any, np.ndarray]) -> None:
        self._engine, self._kept = engine, ""
        compressor: Any = engine._loaded.compressor
        scorer, shorten = compressor._windows._scorer, compressor.shorten
        scorer.block_budget, score = block_budget, scorer.score

        def remembered(tokens: Sequence[int], *others: Any) -> np.ndarray:
            if (key := tuple(tokens)) not in scores:
                scores[key] = score(tokens, *others)
            return scores[key]

        def watched(*arguments: Any) -> list[str]:
            self._kept = "".join(parts := shorten(*arguments))
            return list(parts)

        scorer.score, compressor.shorten = remembered, watched

    def whole(self, document: Document) -> list[Row]:
        if len(self._engine.encode_chat(message(document.text, document.cases[-1]))) > CONTEXT - 256:
            return []
        return list(self._answers(document.text, document.cases, WHOLE, 1))

    def shortened(self, document: Document, keep: float) -> list[Row]:
        """The head and tail get as many tokens as the longest of the compressed documents."""
        rows = list(self._answers(document.text, document.cases, COMPRESSED, keep))
        frames = (len(self._engine.encode_chat(message("", case))) for case in document.cases)
        half = max(row["tokens"] - frame for row, frame in zip(rows, frames, strict=True)) // 2
        tokens = self._engine.encode(document.text)
        ends = f"{self._engine.decode(tokens[:half])}{GAP} {self._engine.decode(tokens[-half:])}"
        return [*rows, *self._answers(ends, document.cases, ENDS, keep)]

    def _answers(self, text: str, cases: list[Case], method: str, keep: float) -> Iterator[Row]:
        started: list[tuple[Generation, str]] = []
        for case in cases:
            self._kept = text
            options = {"compress": True, "keep": keep} if method == COMPRESSED else {"compress": False}
            answer = self._engine.stream_chat(
                message(text, case), temperature=0, max_tokens=ANSWER_TOKENS * len(case.wanted), **options
            )
            started.append((answer, self._kept))
        for case, (answer, kept) in zip(cases, started, strict=True):
            answer.wait()
            yield {
                "target": self._engine.name,
                "method": method,
                "keep": keep,
                "kind": case.kind,
                "tokens": answer.kept_tokens or answer.prompt_tokens,
                "depths": [round(one.depth, 3) for one in case.wanted],
                "survived": [one.sentence in kept for one in case.wanted],
                "right": [one.is_in(answer.text) for one in case.wanted],
                "question": case.question,
                "reply": answer.text,
            }


def run(args: argparse.Namespace) -> None:
    setup = {name: vars(args)[name] for name in ("scorer", "quant", "block_budget", "characters", "seed")}
    earlier = [row for row in read_rows(args.results) if row["setup"] == setup]
    done = {(row["target"], row["document"], row["keep"], row["kind"]) for row in earlier}
    scores: dict[Any, np.ndarray] = {}
    settings = {
        "quant": args.quant,
        "compress_quant": args.quant,
        "context": CONTEXT,
        "cache_tokens": 4 * CONTEXT,
        "draft": "none",
    }
    with ExitStack() as stack, args.results.open("a", encoding="utf-8") as results:
        engines = [
            stack.enter_context(Engine(name, compress=args.scorer, **settings)) for name in args.targets
        ]
        readers = {engine.name: Reader(engine, args.block_budget or None, scores) for engine in engines}
        for number in range(args.documents):
            built = build_document(number, args.characters, args.seed)
            for keep, (name, reader) in (
                (keep, pair) for keep in (1, *args.keep) for pair in readers.items()
            ):
                kinds = {kind for kind in args.kinds if (name, number, keep, kind) not in done}
                if cases := [case for case in built.cases if case.kind in kinds]:
                    document = Document(built.text, cases)
                    rows = reader.whole(document) if keep == 1 else reader.shortened(document, keep)
                    results.writelines(
                        f"{json.dumps({'setup': setup, 'document': number} | row)}\n" for row in rows
                    )
                    results.flush()
                    print(f"document {number + 1}, {name}, keep {keep}: {len(rows)} answers", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--scorer", default=SCORER)
    parser.add_argument("--quant", default="q8_0")
    parser.add_argument("--keep", type=float, nargs="+", default=[0.2])
    parser.add_argument("--block-budget", type=int, default=DEFAULT_BUDGET, help="pages; 0 is dense")
    parser.add_argument("--characters", type=int, default=24000, help="of a document")
    parser.add_argument("--documents", type=int, default=DOCUMENTS, choices=range(DOCUMENTS + 1))
    parser.add_argument(
        "--kinds", nargs="+", default=KINDS, choices=KINDS, metavar="KIND", help="; ".join(KINDS)
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.documents:
        run(args)
    print(tables(read_rows(args.results)))


if __name__ == "__main__":
    main()
