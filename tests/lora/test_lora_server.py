"""A server that offers adapters as model names."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import engines
import pytest
import servers
from engines import GREEDY, random_tokens
from model_stores import Stores

from sluice.errors import InputError
from sluice.server.models.config import served_models
from sluice.server.models.served import ServedModel

PROMPT = random_tokens(150)
COMMON = ServedModel("", "")


def test_each_adapter_is_a_model_on_one_engine(tiny_model, adapter):
    base, (one, _), (two, _) = tiny_model("llama3"), adapter(), adapter(seed=1)
    choices = {base.name: None, "tuned0": str(one), "tuned1:0.5": f"{two}:0.5"}
    expected = {}
    for name, lora in choices.items():
        with engines.load(base, "cpu", lora=lora) as engine:
            expected[name] = engine.generate(PROMPT, max_tokens=12, **GREEDY)
    assert len(set(expected.values())) == len(choices)

    with (
        servers.serve(base, "--lora", one, "--lora", f"{two}:0.5") as server,
        ThreadPoolExecutor(6) as clients,
    ):

        def ask(name):
            return server.http.post(
                "/v1/completions", json={"model": name, "prompt": PROMPT, "max_tokens": 12, **GREEDY}
            )

        names = [*choices] * 2
        for name, response in zip(names, clients.map(ask, names), strict=True):
            assert (response.json()["model"], response.json()["choices"][0]["text"]) == (name, expected[name])
        assert [model.id for model in server.openai.models.list()] == list(choices)
        assert [model["name"] for model in server.http.get("/status").json()["models"]] == [base.name]
        assert "tuned1:0.5" in servers.refusal(ask("tuned2"), 404).message

        def chats(name):
            messages, options = [{"role": "user", "content": "Hello"}], {"temperature": 0, "num_predict": 12}
            body = {"model": name, "messages": messages, "options": options, "stream": False}
            openai = server.openai.chat.completions.create(
                model=name, messages=messages, max_tokens=12, temperature=0
            )
            ollama = server.http.post("/api/chat", json=body).json()["message"]["content"]
            assert ollama.strip() == openai.choices[0].message.content.strip()
            return ollama

        assert len(set(map(chats, choices))) == len(choices)


def configured(folder, text, given=()):
    (path := folder / "sluice.toml").write_text(text)
    return served_models(given, str(path), COMMON)


def test_tables_that_differ_only_in_their_adapters_share_an_engine(tmp_path, monkeypatch):
    Stores(tmp_path, monkeypatch)
    for name in ("base", "sql", "poems"):
        (tmp_path / name).mkdir()
    models = configured(
        tmp_path,
        """
        models.early = {model = "./base", context = 512, lora = "poems:0.5"}
        models.main = {model = "base", context = 512, temperature = 0.5}
        models.sql = {model = "main", lora = ["sql", "poems"], aliases = ["db"], top_k = 3}
        models.longer = {model = "main", lora = "sql", context = 1024}
        models.first = {model = "o/r", lora = "sql"}
        """,
    )
    assert {host.name: [guest.name for guest in host.guests] for host in models.named} == {
        "main": ["early", "sql"],
        "longer": [],
        "o/r": ["first"],
    }
    adapters = {
        None: None,
        "early": [f"{tmp_path}/poems:0.5"],
        "sql": [f"{tmp_path}/sql", f"{tmp_path}/poems"],
    }
    assert models.named[0].engine_settings == {"context": 512, "lora": adapters}
    sql = asyncio.run(models.find("DB", ()))
    assert models.host(sql) is models.named[0]
    assert sql.options({}, chat=True) == {"temperature": 0.5, "top_k": 3, "lora": "sql"}


def test_a_table_with_an_adapter_is_never_served_without_it(tiny_model, adapter, tmp_path):
    shutil.copytree(adapter()[0], tmp_path / "sql")
    (path := tmp_path / "sluice.toml").write_text(
        f'models.sql = {{model = "{tiny_model("llama3")}", lora = "sql"}}'
    )
    with engines.load(tiny_model("llama3"), "cpu", lora=tmp_path / "sql") as engine:
        expected = engine.generate(PROMPT, max_tokens=12, **GREEDY)
    with servers.serve("sql", "--config", path) as server:
        body = {"model": "anything", "prompt": PROMPT, "max_tokens": 12, **GREEDY}
        assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == expected
        assert server.http.get("/status").json()["only"]["lora"] == [str(tmp_path / "sql")]


def test_the_flag_needs_one_model_and_names_that_differ(tmp_path):
    def serve(given, *lora):
        return served_models(given, None, ServedModel("", "", (), {"lora": list(lora)}))

    for given in ([], ["a", "b"]):
        with pytest.raises(InputError, match="with one -m"):
            serve(given, "sql")
    with pytest.raises(InputError, match="two models are called 'sql'"):
        serve(["a"], "sql", "sql")
    (own,) = serve([str(tmp_path)], str(tmp_path)).named
    assert (own.name, own.guests, own.engine_settings) == (tmp_path.name, (), {"lora": [str(tmp_path)]})
