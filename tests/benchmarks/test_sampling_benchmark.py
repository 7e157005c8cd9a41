"""benchmarks/sampling.py, on a model small enough to check only that it runs."""

import sys

import sampling


def test_the_table_has_each_option_for_each_number_of_streams(tiny_model, monkeypatch, capsys):
    flags = ["--model", tiny_model("llama3"), "--streams", 1, 2, "--new-tokens", 2, "--repeats", 1]
    monkeypatch.setattr(sys, "argv", ["sampling.py", "cpu", *map(str, flags)])
    sampling.main()
    rows = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[:2] for row in rows] == [[name, streams] for streams in "12" for name in sampling.CASES]
    assert rows[0][3:] == ["100.0%", "0"]
