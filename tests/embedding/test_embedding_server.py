"""Embeddings and reranking through the server's routes and the command, beside a chat model."""

import io
import json
import sys

import numpy as np
import ollama
import pytest
import servers
from servers import refusal, wait_until

import sluice
from sluice.cli import main

TEXTS = ["The sluice holds water.", "A gate.", "Water runs to the mill."]
LONG = "water gate " * 600


@pytest.fixture(scope="module")
def server(tiny, tiny_model, tmp_path_factory):
    folders = {"chat": tiny_model("llama3"), "e": tiny("bert").folder, "r": tiny("bert-reranker").folder}
    config = tmp_path_factory.mktemp("config") / "models.toml"
    config.write_text("".join(f"[models.{name}]\nmodel = '{path}'\n" for name, path in folders.items()))
    with servers.serve("chat", "-m", "e", "-m", "r", "--config", config, "--draft", "lookup") as server:
        server.ollama = ollama.Client(server.url, trust_env=False)
        yield server


@pytest.fixture(scope="module")
def embedder(tiny):
    with sluice.Engine(tiny("bert").folder, device="cpu") as engine:
        yield engine


@pytest.fixture(scope="module")
def scores(tiny):
    with sluice.Engine(tiny("bert-reranker").folder, device="cpu") as engine:
        return engine.rerank("water", TEXTS).scores


@pytest.mark.parametrize("form", ["float", "base64"])
def test_openais_client_gets_the_engines_vectors(server, embedder, form):
    expected, create = embedder.embed(TEXTS, dimensions=8), server.openai.embeddings.create
    keywords = {"model": "e", "dimensions": 8} | ({"encoding_format": form} if form == "float" else {})
    for given in TEXTS, list(map(embedder.encode, TEXTS)):
        reply = create(input=given, **keywords)
        assert np.array_equal([each.embedding for each in reply.data], expected.vectors)
        assert (reply.model, reply.usage.prompt_tokens, reply.data[2].index) == ("e", expected.tokens, 2)
        assert create(input=given[1], **keywords).data[0].embedding == reply.data[1].embedding


def test_ollamas_client(server, embedder):
    reply = server.ollama.embed("e", [*TEXTS, LONG])
    expected = embedder.embed([*TEXTS, LONG], truncate=True, normalize=True)
    assert np.array_equal(reply.embeddings, expected.vectors) and reply.prompt_eval_count == expected.tokens
    plain = embedder.embed(TEXTS[:1], normalize=False).vectors[0]
    assert np.array_equal(server.ollama.embeddings("e", TEXTS[0]).embedding, plain)
    with pytest.raises(ollama.ResponseError, match="longer than"):
        server.ollama.embed("e", LONG, truncate=False)
    assert server.ollama.show("e").capabilities == ["embedding"]
    assert server.ollama.embed("e", keep_alive=0).embeddings == []
    wait_until(lambda: "e:latest" not in [each.model for each in server.ollama.ps().models])


def test_reranking(server, scores):
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    body = {"model": "r", "query": "water", "documents": documents, "top_n": 2, "return_documents": True}
    best = np.argsort(scores)[::-1][:2]
    assert server.http.post("/v1/rerank", json=body).json()["results"] == [
        {"index": at, "relevance_score": scores[at], "document": {"text": TEXTS[at]}} for at in best
    ]


def test_the_three_stay_loaded_together(server):
    assert [each.task for each in server.openai.models.list()] == ["generate", "embed", "rerank"]
    server.openai.chat.completions.create(
        model="chat", messages=[{"role": "user", "content": "a"}], max_tokens=1
    )
    server.openai.embeddings.create(model="e", input="a")
    server.http.post("/rerank", json={"model": "r", "query": "a", "documents": []}).raise_for_status()
    assert len(server.http.get("/status").json()["models"]) == len(server.samples("sluice_engine_up")) == 3


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/embeddings", {"model": "e", "input": LONG}, "longer than the model's context"),
        ("/v1/embeddings", {"model": "e", "input": []}, "input is []"),
        ("/v1/embeddings", {"model": "e", "input": ["a"] * 16385}, "16384"),
        ("/v1/embeddings", {"model": "e", "input": [10**9]}, "a token id"),
        ("/v1/embeddings", {"model": "e", "input": "a", "dimensions": 0}, "dimensions is 0"),
        ("/v1/embeddings", {"model": "e", "input": "a", "truncate_prompt_tokens": 5}, "give -1"),
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "writes text"),
        ("/v1/rerank", {"model": "e", "query": "a", "documents": ["b"]}, "gives embeddings"),
        ("/v1/completions", {"model": "e", "prompt": "a"}, "gives embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, route, body, words):
    assert words in refusal(server.http.post(route, json=body)).message


def test_a_disconnect_cancels_the_work(server):
    body = {"model": "e", "input": [LONG[:400]] * 16000, "truncate": True}
    with server.post_unread("/v1/embeddings", body):
        wait_until(lambda: server.metric("sluice_answers_due"))
    wait_until(lambda: "POST /v1/embeddings 499" in server.log())


def test_the_command(tiny, embedder, scores, capsys, monkeypatch):
    def run(variant, *words):
        code = main(["embed", "-m", str(tiny(variant).folder), "--device", "cpu", *words])
        return code, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    piped = io.BufferedReader(io.BytesIO("\r\n".join(TEXTS).encode("utf-8-sig")))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    assert np.array_equal([each["embedding"] for each in run("bert")[1]], embedder.embed(TEXTS).vectors)
    ranked = [{"index": at, "score": score} for at, score in enumerate(scores)]
    assert run("bert-reranker", "--query", "water", *TEXTS) == (0, ranked)
    assert run("bert-reranker", "a") == run("bert", "--query", "a", "b") == run("bert", LONG) == (2, [])
