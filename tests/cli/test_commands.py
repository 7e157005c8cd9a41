"""The commands, run for real on tiny models inside the test process."""

import codecs
import io
import json
import os
import shutil
import sys
import threading
from itertools import pairwise

import pytest
from shortening import QUESTION, document

import sluice
from sluice.cli import main, text_input
from sluice.commands.bench import throughput as bench_tool
from sluice.util.text_files import PIECE_CHARACTERS

GREEDY = ("--temp", 0, "--max-tokens", 8)
TEXT = "The river runs through the gate.\nGrüße, 你好 🙂\n"


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama3")


@pytest.fixture
def engine(model):
    """As fresh as the command's own, so that both compute the very same steps."""
    with sluice.Engine(model) as engine:
        yield engine


@pytest.fixture
def base_model(model, tmp_path):
    """The model without its chat template."""
    folder = shutil.copytree(model, tmp_path / "base model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def greedy_chat(engine, *messages):
    return engine.chat(list(messages), temperature=0, max_tokens=8)


def assert_refused(result, code, *words):
    assert (result.code, result.out) == (code, "")
    assert result.err.startswith("error: ") and result.err.count("\n") == 1, result.err
    assert all(word in result.err for word in words), result.err


# generate


def test_generate_applies_the_chat_template(run, model, engine):
    expected = greedy_chat(engine, ("system", "Be brief."), ("user", "Hello"))
    result = run("generate", "Hello", "-m", model, "--system", "Be brief.", *GREEDY)
    assert result == (0, expected + "\n", "The answer was cut short: it reached --max-tokens (8).\n")


def test_an_answer_says_so_only_if_it_was_cut_short(run, model, engine):
    endless = "generate", "Hi", "-m", model, "--raw", "--logit-bias", "40=100"
    assert "cut short: the context of 16 tokens is full" in run(*endless, "-c", 16).err
    assert "cut short: it reached --max-tokens (2)" in run(*endless, "--json", "--max-tokens", 2).err
    assert "cut short" in run("chat", "-m", model, *GREEDY, stdin="Hi\n").err
    assert run(*endless, "--stop", engine.decode([40])).err == ""


def test_generate_raw_as_json(run, model, engine):
    answer = run("generate", "Hello", "-m", model, "--raw", "--json", *GREEDY).json
    assert answer["text"] == engine.generate("Hello", temperature=0, max_tokens=8)
    assert answer["prompt_tokens"] == len(engine.encode("Hello"))
    assert (len(answer["token_ids"]), answer["finish_reason"]) == (8, "length")
    assert answer["ttft_s"] > 0 and answer["decode_tok_s"] > 0


def test_every_sampling_flag_reaches_the_engine(run, model, engine):
    options = {
        "top_p": 0.95,
        "top_k": 100,
        "min_p": 0.01,
        "repetition_penalty": 1.3,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
        "seed": 7,
        "max_tokens": 24,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--temp", 1.5, "--logit-bias", "40=6", "--logit-bias", "41=-inf"]
    expected = engine.generate("Hi", temperature=1.5, logit_bias={40: 6, 41: float("-inf")}, **options)
    assert run("generate", "Hi", "-m", model, "--raw", "--json", *flags).json["text"] == expected


def test_the_prompt_can_come_from_standard_input(run, model):
    flags = ("-m", model, "--raw", *GREEDY)
    assert run("generate", "-", *flags, stdin="Grüße\r\n".encode("utf-16")) == run(
        "generate", "Grüße", *flags
    )


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        (["Sum up"], "One\r\nTwo\r\n".encode("utf-8-sig"), "One\nTwo\n\nSum up"),
        (["Sum up", "-"], "One\n\n \n", "One\n\nSum up"),
        (["-", "Sum up"], "One\n".encode("utf-16"), "One\n\nSum up"),
        (["Sum up", "-"], "", "Sum up"),
        (["Sum up"], " \n\n", "Sum up"),
        ([], "One\n", "One"),
    ],
)
def test_piped_input_goes_before_the_prompt(run, model, engine, arguments, piped, prompt):
    result = run("generate", *arguments, "-m", model, "--json", *GREEDY, stdin=piped)
    answer = result.json
    assert ("holds no text" in result.err) == (piped == "")
    assert answer["prompt_tokens"] == len(engine.encode_chat([("user", prompt)]))
    assert answer["text"] == greedy_chat(engine, ("user", prompt))


def test_a_schema_from_standard_input_is_not_part_of_the_prompt(run, model, engine):
    answer = run("generate", "Hi", "-m", model, "--json-schema", "-", "--json", stdin='{"const": 7}').json
    assert (answer["text"], answer["prompt_tokens"]) == ("7", len(engine.encode_chat([("user", "Hi")])))


@pytest.mark.parametrize("waits", [False, True])
def test_only_a_dash_waits_for_a_silent_pipe(model, engine, monkeypatch, capsys, waits):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)

        def load_and_then_write(*arguments, load=sluice.Engine, **settings):
            loaded = load(*arguments, **settings)
            if waits:
                threading.Timer(0.2, lambda: (pipe.write("Late"), pipe.close())).start()
            return loaded

        monkeypatch.setattr(sluice, "Engine", load_and_then_write)
        code = main(["generate", "Hi", *["-"] * waits, "-m", str(model), *map(str, GREEDY)])
    out, err = capsys.readouterr()
    assert (code, out) == (0, greedy_chat(engine, ("user", "Late\n\nHi" if waits else "Hi")) + "\n")
    assert ('add "-" to wait' in err) != waits


def test_the_unreadable_input_that_nohup_leaves_is_no_input(model, monkeypatch):
    with os.fdopen(os.open(os.devnull, os.O_WRONLY)) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(["generate", "Hi", "-m", str(model), "--max-tokens", "1"]) == 0


@pytest.mark.parametrize("arguments", [["-"], ["Sum up"]])
def test_generate_reads_no_more_than_could_fit(run, model, engine, arguments):
    result = run("generate", *arguments, "-m", model, stdin="word " * 1_500_000)
    assert_refused(result, 2, "standard input has over", f"context of {engine.context}")
    assert sys.stdin.buffer.tell() < engine.max_prompt_characters + 2 * PIECE_CHARACTERS < 1_000_000


def test_a_text_beyond_the_limit_is_refused_unread(run, monkeypatch):
    monkeypatch.setattr(text_input, "MAX_CHARACTERS", 1000)
    assert_refused(
        run("perplexity", "-", "-m", "./absent", stdin="a" * 1_000_000), 2, "over 1,000 characters"
    )
    assert sys.stdin.buffer.tell() < 100_000
    assert_refused(run("perplexity", "/dev/zero", "-m", "./absent"), 2, "NUL")


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_the_reasoning_flags_reach_the_template(run, model, engine, tmp_path, command):
    (template := tmp_path / "levels.jinja").write_text(
        "{% for message in messages %}{{ message.content }}{% endfor %}"
        " {{ reasoning_effort }}{{ ' with care' if enable_thinking }}"
    )

    def prompt_tokens(*flags):
        line = "Hi\n" if command == ["chat"] else ""
        fields = run(
            *command, "-m", model, "--chat-template", template, "--json", *GREEDY, *flags, stdin=line
        ).json
        return fields.get("answers", [fields])[0]["prompt_tokens"]

    assert prompt_tokens("--reasoning-effort", "HIGH") == len(engine.encode("Hi high with care"))
    assert prompt_tokens("--no-reasoning") < prompt_tokens("--reasoning")


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_a_reasoning_budget_ends_the_reasoning(run, model, tmp_path, command):
    (template := tmp_path / "thinks.jinja").write_text(
        "{% for message in messages %}{{ message.content }}{% endfor %}"
        "{{ '<think>' if add_generation_prompt }}"
    )
    flags = "--chat-template", template, "--logit-bias", "40=100", "--max-tokens", 24, "--reasoning-budget", 3
    fields = run(*command, "-m", model, "--json", *flags, stdin="Hi\n").json
    answer = fields.get("answers", [fields])[0]
    assert len(answer["reasoning"]) == 3 and answer["content"]


def test_flags_may_precede_the_command_and_verbose_times_the_layers(run, model):
    result = run(
        "-v", "-m", f"{model}/", "generate", "Hi", "-q", "Q8_0", "--device", "CPU", "--json", *GREEDY
    )
    assert result.json["token_ids"] and "layer 1" in result.err


def test_a_model_without_a_template_continues_text_but_does_not_chat(run, base_model, engine):
    result = run("generate", "Hello", "-m", base_model, *GREEDY)
    assert result.out == engine.generate("Hello", temperature=0, max_tokens=8) + "\n"
    assert "no chat template" in result.err
    assert_refused(run("chat", "-m", base_model, stdin="Hi\n"), 2, "no chat template", "--raw")


# chat


def test_piped_chat_remembers_and_reuses_earlier_turns(run, model, engine):
    question = "[bold]What[/] is [/the] river? " * 8 + "Why?"
    first = greedy_chat(engine, ("user", question))
    second = greedy_chat(engine, ("user", question), ("assistant", first), ("user", "More"))
    lines = f"\ufeff{question}\r\n\r\nMore\r\nexit\r\nNever read\r\n"
    assert run("-m", model, *GREEDY, stdin=lines)[:2] == (0, f"{first}\n{second}\n")

    record = run("-m", model, *GREEDY, "--json", stdin=lines).json
    assert [message["content"] for message in record["messages"]] == [question, first, "More", second]
    assert record["answers"][1]["cached_tokens"] >= 64


def test_clear_keeps_only_the_system_message(run, model):
    record = run("chat", "-m", model, *GREEDY, "--system", "Sing.", "--json", stdin="One\n/clear\nTwo").json
    assert [message["content"] for message in record["messages"][:-1]] == ["Sing.", "Two"]


def test_stats_and_help(run, model):
    result = run("chat", "-m", model, "-c", 512, *GREEDY, stdin="/stats\n/help\nHi\n/stats\n")
    assert result.code == 0
    assert all(words in result.out for words in ("none yet", "/clear", "tok/s", "of 512 tokens"))


def test_an_unknown_command_is_refused_but_a_path_is_a_message(run, model):
    result = run("chat", "-m", model, *GREEDY, "--json", stdin="/stat\n/usr/bin\n")
    assert result.code == 2 and "/stat is not a command" in result.err
    assert json.loads(result.out)["messages"][0]["content"] == "/usr/bin"


def test_a_turn_beyond_the_context_loses_nothing(run, model):
    flags = ("chat", "-m", model, "-c", 128, "--json", *GREEDY)
    result = run(*flags, stdin=f"One\n{'zq ' * 200}\nTwo\n")
    (complaint,) = [line for line in result.err.split("\n") if line.startswith("error: ")]
    assert result.code == 2 and "128" in complaint and "is kept" in complaint and "dropped" not in result.err
    assert json.loads(result.out)["messages"] == run(*flags, stdin="One\nTwo\n").json["messages"]


@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
def test_a_full_chat_drops_its_oldest_turns_in_blocks(run, tiny_model, variant):
    lines = [f"Turn {turn} asks about the river." for turn in range(40)]
    flags = "chat", "-m", tiny_model(variant), "-c", 512, "--system", "Sing.", "--json", *GREEDY
    result = run(*flags, "--logit-bias", "40=100", stdin="\n".join(lines))
    record, answers = result.json, result.json["answers"]
    assert [message["content"] for message in record["messages"][1::2]] == lines
    assert all(len(answer["token_ids"]) == 8 for answer in answers)

    drops = 0
    for before, answer in pairwise(answers):
        if answer["prompt_tokens"] < before["prompt_tokens"]:
            drops += 1
            assert 512 / 3 < answer["prompt_tokens"] < 512 * 2 / 3
        else:
            assert answer["cached_tokens"] > before["prompt_tokens"] - 64
    assert 1 < drops == result.err.count("dropped its oldest") < len(lines) / 4

    kept = [record["messages"][0], *record["messages"][1 + 2 * record["dropped_turns"] : -1]]
    with sluice.Engine(tiny_model(variant)) as engine:
        assert len(engine.encode_chat(kept)) == answers[-1]["prompt_tokens"]


def test_a_long_message_displaces_as_many_turns_as_it_needs(run, model):
    lines = ["One", "Two", "Three", "z" * 90]
    record = run("chat", "-m", model, "-c", 128, "--json", *GREEDY, stdin="\n".join(lines)).json
    assert record["dropped_turns"] == 3 and len(record["answers"][-1]["token_ids"]) == 8


# bench, perplexity, plan and hardware


@pytest.mark.parametrize(
    ("flags", "window"), [((), 8192), (("-c", 0), 65536), (("--cache-tokens", 512), 512)]
)
def test_the_default_window_of_perplexity_is_not_the_engines(
    run, model, tmp_path, monkeypatch, flags, window
):
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path))
    folder = shutil.copytree(model, tmp_path / "long")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 65536}
    (folder / "config.json").write_text(json.dumps(config))
    for base in (), ("--base", folder):
        assert (
            run("perplexity", "-", "-m", folder, "--json", *flags, *base, stdin=TEXT).json["context"]
            == window
        )


def test_perplexity_against_a_base(run, model, tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path))
    flags = "perplexity", "-", "-m", model
    plain = run(*flags, "--json", stdin=TEXT).json
    result = run(*flags, "-q", "q4_k", "--base", model, "--json", stdin=TEXT).json
    assert result.keys() > plain.keys()
    assert result["base_perplexity"] == plain["perplexity"] != result["perplexity"]
    assert result["kl_divergence"] > result["kl_standard_error"] > 0
    table = run(*flags, "--base", model, stdin=TEXT).out
    assert "0.000000 +/- 0.000000" in table and "100.00%" in table


def test_bench_as_json(run, model):
    result = run("bench", "-m", model, "-p", 70, "-n", 4, "-d", 100, "--batch", 3, "--json").json
    assert all(result[key] > 0 for key in ("prefill_tok_s", "decode_tok_s", "ttft_s", "peak_ram_mb"))
    assert (result["peak_vram_mb"] is None) == (result["device"] == "cpu")


# As the last release without --regression printed it, but for the tiers' figures.
OLD_BASELINE = """{"prefill_tok_s": 1000.0, "decode_tok_s": 100.0, "ttft_s": 0.008, "step_ms": 10.0,
"kept_tokens": null, "peak_vram_mb": 900.0, "peak_ram_mb": 448.5, "reader": null, "spilled_pages": 0,

"restored_pages": 0, "device": "cuda", "draft": null, "compress": null, "model": "elsewhere",
"prompt_tokens": 8, "new_tokens": 2, "depth": 0, "batch": 1, "keep": null}
"""


@pytest.fixture
def speeds(monkeypatch):
    """Prefill and decode speeds that `bench` will find, in turn, instead of timing anything."""
    waiting, engines = [], []

    def bench(engine, workload, repeats):
        assert all(earlier._current is None for earlier in engines)
        engines.append(engine)
        return bench_tool.BenchResult(*waiting.pop(0), ttft_s=0.5, step_ms=1.0)

    monkeypatch.setattr(bench_tool, "bench", bench)
    return waiting


def test_a_sweep_measures_each_format_once(run, model):
    flags = "bench", "-m", model, "-p", 8, "-n", 2, "-r", 1, "--json"
    wide, narrow = run(*flags, "--sweep", "Q8_0, q4_k,q8_0,").json["sweep"]
    alone = run(*flags, "-q", "q4_k").json
    assert (wide["quant"], narrow["quant"]) == ("q8_0", "q4_k") and narrow.keys() == alone.keys()
    assert sum(wide["weight_bytes"].values()) > sum(narrow["weight_bytes"].values())
    assert narrow["weight_bytes"] == alone["weight_bytes"] and narrow["decode_tok_s"] > 0
    assert narrow["load_s"] > 0


def test_a_sweep_is_held_to_its_baseline_format_by_format(run, model, speeds, tmp_path):
    speeds += [(1000, 100), (2000, 200)]
    path = tmp_path / "baseline.json"
    path.write_text(run("bench", "-m", model, "-p", 9, "-n", 3, "--sweep", "q8_0,q4_k", "--json").out)

    speeds += [(5000, 91), (1900, 200)]
    result = run("bench", "--regression", path)
    lines = [line.split() for line in result.out.splitlines()]
    assert result.code == 0 and "Differs" not in result.err and "Prefill 9, tok/s" in result.out
    swept, *held = (line[2:] for line in lines if line[:1] == ["q4_k"])
    assert float(swept[0]) >= 0 and swept[1:] == ["1,900.0", "200.0", "0.500"]
    assert held == [
        ["2,000.0", "1,900.0", "-5.0%", "ok"],
        ["200.0", "200.0", "+0.0%", "ok"],
    ]

    speeds += [(2000, 170), (1000, 100)]
    result = run("bench", "--regression", path, "--sweep", "q4_k,q8_0", "--kv-quant", "q8", "--json")
    verdict = json.loads(result.out)["regression"]
    assert result.code == 1 and result.err.endswith("10%: q4_k decode by 15.0%\n") and not verdict["passed"]
    assert [change["regressed"] for change in verdict["changes"]] == [False, True, False, False]
    assert verdict["differences"] == ['settings.kv_quant was not set and is "q8"']

    for tolerance, code in (("20%", 0), ("0.14", 1)):
        speeds.append((2000, 170))
        assert run("bench", "--regression", path, "-q", "Q4_K", "--tolerance", tolerance).code == code
    assert_refused(run("bench", "--regression", path, "--sweep", "q4_k,fp8"), 2, "no run of fp8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_old_baseline_serves_however_it_was_saved(run, model, speeds, tmp_path, encoding):
    (tmp_path / "old.json").write_text(OLD_BASELINE, encoding=encoding, newline="\r\n")
    speeds.append((800, 100))
    result = run("bench", "-m", model, "--device", "cpu", "--regression", tmp_path / "old.json")
    assert result.code == 1 and "prefill by 20.0%" in result.err and "Prefill 8 " in result.out
    assert 'device was "cuda" and is "cpu"' in result.err and result.err.count("Differs") == 2


@pytest.mark.parametrize(
    ("baseline", "flags", "words"),
    [
        ("", "", "is empty"),
        ("Model  tiny", "", "is not JSON"),
        ("[1]", "", "not what bench prints"),
        ('{"sweep": 3}', "", "not what bench prints"),
        ('{"sweep": [{"decode_tok_s": 5}]}', "", "no quant"),
        ('{"dataset": "humaneval", "plain_tok_s": 5}', "", "without --dataset"),
        ('{"decode_tok_s": "fast"}', "", "'fast'"),
        ('{"decode_tok_s": NaN}', "", "nan"),
        ('{"decode_tok_s": 0}', "", "is 0"),
        ('{"decode_tok_s": 5, "batch": 0}', "", "batch in"),
        ('{"decode_tok_s": 5, "quant": 4}', "", "not a name"),
        ('{"decode_tok_s": 5}', "-n 0", "none of the speeds"),
        ('{"decode_tok_s": 5}', "--tolerance 10", "5% or 0.05"),
        ('{"decode_tok_s": 5}', "--sweep q4_k,q8_0", "the same --sweep"),
        (None, "--sweep q4_k,q9", "'q9'"),
        (None, "--sweep ,", "names no format"),
        (None, "--sweep q4_k -q q8_0", "-q has no effect"),
        (None, "--sweep q4_k --dataset humaneval", "--sweep has no effect"),
        (None, "--tolerance 5%", "without --regression"),
    ],
)
def test_a_bad_comparison_is_refused_before_the_model_is_sought(run, tmp_path, baseline, flags, words):
    (tmp_path / "baseline.json").write_text(baseline or "")
    given = [] if baseline is None else ["--regression", tmp_path / "baseline.json"]
    assert_refused(run("bench", "-m", "absent.gguf", *given, *flags.split()), 2, words)


def test_bench_leaves_out_a_phase_of_no_tokens(run, model):
    result = run("bench", "-m", model, "-p", 0, "-n", 4, "-c", 1000)
    assert "Decode 4" in result.out and "Prefill" not in result.out


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.encode("utf-32-le"),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "utf-16-be", "unmarked-le", "unmarked-be", "utf-32", "unmarked-32"],
)
def test_perplexity_is_the_same_however_the_file_was_saved(run, model, tmp_path, monkeypatch, data):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my text.txt").write_bytes(data)
    plain = run("perplexity", "-", "-m", model, "--json", stdin=TEXT).json
    assert run("perplexity", "~/my text.txt", "-m", model, "--json").json == pytest.approx(plain)


@pytest.mark.parametrize(
    ("data", "words"), [(b"", "no text"), (b"caf\xe9 au lait", "UTF-8"), (b"GGUF and more\0", "UTF-8")]
)
def test_perplexity_refuses_what_is_not_text(run, model, tmp_path, data, words):
    (tmp_path / "sample").write_bytes(data)
    assert_refused(run("perplexity", tmp_path / "sample", "-m", model), 2, "sample", words)


def test_plan(run, model):
    plan = run("plan", "-m", model, "-c", 256, "--json").json
    assert plan["context"] == 256 and sum(plan["parts"].values()) == plan["total"] <= plan["budget"]
    text = run("plan", "-m", model).out
    assert all(part in text for part in plan["parts"])


@pytest.mark.parametrize("variant", ["qwen3_5", "qwen3_5_moe", "granitemoe", "deepseek_v3"])
def test_the_measuring_commands_run_every_kind_of_layer(run, tiny_model, variant):
    model = ("-m", tiny_model(variant))
    assert ("recurrent state" in run("plan", *model).out) == variant.startswith("qwen3_5")
    bench = run("bench", *model, "-p", 20, "-n", 3, "-r", 1, "--batch", 2, "-v", "--json")
    assert bench.json["decode_tok_s"] > 0 and "layer 1" in bench.err
    assert run("perplexity", "-", *model, "--json", stdin=TEXT).json["perplexity"] > 1


def test_hardware(run):
    assert sluice.hardware().cpu.model in run("--hardware").out
    assert run("hardware", "--json").json["ram"] == sluice.hardware().ram


def test_an_ascii_locale_still_gets_the_whole_answer(model, engine, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    token = next(token for token in engine.encode("Grüße") if "ü" in engine.decode([token]))
    with monkeypatch.context() as patch:
        patch.delenv("PYTHONIOENCODING", raising=False)
        patch.setattr(sys, "stdout", output)
        main(["generate", "Hi", "-m", str(model), "--max-tokens", "1", "--logit-bias", f"{token}=100"])
    assert output.buffer.getvalue() == f"{engine.decode([token])}\n".encode()


def test_closed_outputs_are_no_failure(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        patch.setattr(sys, "stderr", None)
        assert main(["generate", "Hi", "-m", str(model), "--max-tokens", "2"]) == 0


# Errors


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("chatt", 2, ["chatt", "sluice --help"]),
        ("--tmp 3", 2, ["--tmp"]),
        ("generate -m MODEL", 2, ["PROMPT", "sluice generate --help"]),
        ("generate Hi", 2, ["-m"]),
        ("generate Hi there -m MODEL", 2, ["there", "quotes"]),
        ("generate - -m MODEL", 2, ["empty"]),
        ("generate Hi -m MODEL --temp warm", 2, ["--temp", "warm"]),
        ("generate Hi -m MODEL --top-p 7", 2, ["top", "7"]),
        ("generate Hi -m MODEL --logit-bias 5", 2, ["--logit-bias", "15=-2.5"]),
        ("generate Hi -m MODEL --raw --system Sing", 2, ["--system", "--raw"]),
        ("generate Hi -m MODEL -c 4", 2, ["context of 4"]),
        ("generate Hi -m MODEL --device tpu", 2, ["tpu", "cuda"]),
        ("generate Hi -m ./[red]absent.gguf", 1, ["[red]absent.gguf"]),
        ("chat -m ./absent --reasoning-effort hard", 2, ["hard", "medium"]),
        ("generate Hi -m ./absent --reasoning-budget=-1", 2, ["--reasoning-budget", "-1"]),
        ("chat -m MODEL --max-tokens 0", 2, ["max_tokens", "0"]),
        ("bench -m MODEL -p 0 -n 0", 2, ["nothing to measure"]),
        ("bench -m MODEL --batch 0", 2, ["--batch"]),
        ("bench -m MODEL -p 100 -c 64 --device cpu", 2, ["64", "-c"]),
        ("perplexity absent.txt -m MODEL", 2, ["absent.txt"]),
        ("plan -m MODEL --ram lots", 2, ["lots", "8G"]),
        ("plan -m MODEL --ram 1", 1, ["--ram"]),
    ],
)
def test_an_error_is_one_line(run, model, line, code, words):
    assert_refused(run(*(model if word == "MODEL" else word for word in line.split())), code, *words)


def test_verbose_adds_the_traceback(run):
    result = run("plan", "-m", "./absent.gguf", "-v")
    assert result.code == 1 and "Traceback" in result.err
    assert result.err.splitlines()[-1].startswith("error: ")


def test_an_unforeseen_failure_is_one_line_too(run, monkeypatch):
    def fail():
        raise RuntimeError("first\nsecond")

    monkeypatch.setattr(sluice, "hardware", fail)
    assert_refused(run("hardware"), 1, "RuntimeError: first second", "-v")


def test_generate_with_a_schema_from_a_windows_file(run, model, tmp_path):
    schema = {"type": "object", "properties": {"né": {"enum": [3, 4]}}, "required": ["né"]}
    schema["additionalProperties"] = False
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(schema, indent=1, ensure_ascii=False), encoding="utf-16", newline="\r\n")
    for source in (path, json.dumps(schema)):
        result = run("generate", "Hi", "-m", model, "--json-schema", source, "--seed", 1)
        assert result.json in ({"né": 3}, {"né": 4})


def test_generate_with_a_regex_a_grammar_or_a_stop(run, model, tmp_path):
    (tmp_path / "answer.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= word "!"\r\nword ::= "gate"\r\n')
    assert run("generate", "Hi", "-m", model, "--grammar", tmp_path / "answer.gbnf").out == "gate!\n"
    assert run("generate", "Hi", "-m", model, "--raw", "--regex", "ab{3}c", "--stop", "bc").out == "abb\n"
    cut = run("generate", "Hi", "-m", model, "--json-object", "--max-tokens", 1)
    assert cut.out.startswith("{") and "--max-tokens" in cut.err


def test_generate_prints_a_forced_call(run, model):
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": parameters}} for name in ("a", "b")
    ]
    words = "generate", "Hi", "-m", model, "--tools", json.dumps(tools), "--tool-choice", "b", "--temp", 0
    call = json.loads(run(*words).out.splitlines()[0])
    assert (call["name"], json.loads(call["arguments"])) == ("b", {})
    assert run(*words, "--json").json["tool_calls"][0]["name"] == "b"


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (("--json-schema", "{oops"), "--json-schema"),
        (("--json-schema", "absent.json"), "absent.json"),
        (("--json-object", "--regex", "a"), "regex"),
        (("--raw", "--no-reasoning"), "--raw"),
    ],
)
def test_a_bad_form_is_refused_before_the_model_is_opened(run, flags, word):
    assert_refused(run("generate", "Hi", "-m", "./absent.gguf", *flags), 2, word)


# Drafts. A model that drafts for itself is nearly always right.


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "My prompts.JSONL").write_bytes(b'\xef\xbb\xbf"Hello"\r\n{"question": "Why?"}\r\n"More"\r\n')
    return tmp_path / "My prompts.JSONL"


def test_generate_with_a_draft_says_the_same_in_fewer_steps(run, model):
    flags = "Hello", "-m", model, "--json", *GREEDY
    plain = run("generate", *flags, "--draft", "none").json
    drafted = run("generate", *flags, "--draft", model, "--draft", "LOOKUP", "--tree-budget", 8, "-v")
    assert drafted.json["token_ids"] == plain["token_ids"] and "tokens_per_step" not in plain
    assert drafted.json["tokens_per_step"] > 1 and "tokens per step" in drafted.err


def test_the_bare_form_takes_a_draft_and_stats_show_it(run, model):
    result = run("--draft", "lookup", "-m", model, *GREEDY, stdin="Hello\n/stats\n")
    assert result.code == 0 and "\nDraft " in result.out and "tokens per step" in result.out


def test_a_plan_makes_room_for_the_draft(run, model):
    flags = "plan", "-m", model, "--gpu", "none", "--draft", model
    whole, small = (run(*flags, *more, "--json").json["parts"] for more in ([], ["--draft-quant", "q8_0"]))
    assert whole["draft"] > small["draft"] > 0
    assert "plain decoding" in run(*flags).out


def test_bench_on_random_tokens_times_a_step_and_claims_no_gain(run, model):
    flags = "bench", "-m", model, "-p", 0, "-n", 16, "-r", 1, "--json"
    plain, drafted = run(*flags).json, run(*flags, "--draft", "lookup", "--tree-budget", 4)
    assert plain["step_ms"] == pytest.approx(1000 / plain["decode_tok_s"])
    assert drafted.json["step_ms"] > 0 and drafted.json.keys() == plain.keys() and "--dataset" in drafted.err


def test_bench_on_a_data_set(run, model, prompts):
    flags = "bench", "-m", model, "--dataset", prompts, "-n", 8, "--limit", 2
    plain, both = run(*flags, "--json").json, run(*flags, "--draft", model, "--tree-budget", 4, "--json").json
    assert plain["plain_tok_s"] > 0 and plain["speedup"] is plain["tokens_per_step"] is None
    assert (both["prompts"], both["identical"], both["speculative_tokens"]) == (2, 2, 14)
    assert both["speedup"] == both["speculative_tok_s"] / both["plain_tok_s"] and both["tokens_per_step"] > 1
    table = run(*flags, "--draft", "lookup", "--temp", 0.5, "--batch", 2).out
    assert all(
        words in table for words in ("temperature 0.5, 2 streams", "Speed-up", "Tokens per step", " of 2")
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bench --tree-budget 4", "--tree-budget has no effect without --draft"),
        ("generate Hi --draft lookup --tree-budget 64", "63"),
        ("generate Hi --draft mtp --draft self", "lookup"),
        ("perplexity - --draft lookup", "--draft"),
        ("bench --limit 2", "--limit has no effect without --dataset"),
        ("bench --dataset humaneval -p 8", "-p has no effect with --dataset"),
        ("bench --dataset humaneval -n 1", "2 or more"),
        ("bench --dataset humaneval --temp -1", "temperature"),
        ("bench --dataset humaneval --limit 2 --batch 3", "2 prompts"),
        ("bench --dataset absent.jsonl", "absent.jsonl"),
    ],
)
def test_bad_draft_and_data_set_flags_are_refused_before_the_model_is_opened(run, line, words):
    assert_refused(run(*line.split(), "-m", "./absent"), 2, words)


@pytest.fixture(scope="module")
def compressing(model, tiny_model):
    return "-m", model, "--threads", 1, "--compress", tiny_model("llama")


@pytest.mark.parametrize(
    "flags",
    [
        ("--keep", 0.5),
        ("--compress-above", 9),
        ("--compress-quant", "q8_0"),
        ("--cache-ram", 1, "--device", "cpu"),
    ],
)
def test_a_cache_or_compression_flag_without_effect_is_refused(run, model, flags):
    assert_refused(run("generate", "Hi", "-m", model, *flags), 2, f"{flags[0]} has no effect")


def test_generate_says_how_much_was_kept(run, compressing):
    result = run("generate", f"{document(60)}\n\n{QUESTION}", *compressing, *GREEDY, "--keep", 0.3, "--json")
    prompt, kept = result.json["prompt_tokens"], result.json["kept_tokens"]
    assert 0.2 < kept / prompt < 0.35
    assert f"kept {kept:,} of {prompt:,} prompt tokens" in result.err


def test_chat_goes_past_its_context_with_compression(run, compressing):
    lines = [document(20, seed).replace("\n", " ") for seed in range(3)]
    result = run("chat", *compressing, *GREEDY, "-c", 600, "--json", stdin="\n".join([*lines, "/stats"]))
    first, _, last = result.json["answers"]
    assert first["kept_tokens"] is None and last["kept_tokens"] < 600 < last["prompt_tokens"]
    assert f"{last['kept_tokens'] + len(last['token_ids'])} of 600 tokens" in result.err


def test_bench_times_a_compressed_prompt_beyond_the_context(run, compressing):
    fields = run("bench", *compressing, "-p", 1500, "-n", 2, "-r", 1, "--keep", 0.1, "--json").json
    assert fields["kept_tokens"] == pytest.approx(150, rel=0.25)
    assert fields["prefill_tok_s"] * fields["ttft_s"] == pytest.approx(1500, abs=2)
    assert_refused(run("bench", *compressing, "-d", 8), 2, "-d")
    assert_refused(run("bench", *compressing, "--dataset", "humaneval"), 2, "--compress has no effect")


def test_the_cache_flags_reach_the_engine(run, model):
    def planned(*flags):
        return run("plan", "-m", model, "--gpu", "h100", "--json", *flags).json

    assert planned("--kv-quant", "q8")["total"] < planned()["total"]
    assert planned("--cache-tokens", 512)["cache_tokens"] == 512
    assert sum(planned("--cache-ram", 0)["host_parts"].values()) < sum(planned()["host_parts"].values())
