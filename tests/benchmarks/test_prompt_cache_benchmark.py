"""benchmarks/prompt_cache.py, on a model small enough to check only that it runs and resumes."""

import sys

import prompt_cache


def test_the_table_has_every_row_and_no_file_is_left(tiny_model, tmp_path, monkeypatch, capsys):
    flags = [tiny_model("qwen3_5"), "--folder", tmp_path, "--tokens", 200, "--repeats", 1, "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["prompt_cache.py", *map(str, flags)])
    prompt_cache.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:6]]
    assert [row[0].split()[1].rstrip(",") for row in rows] == ["Read", "Read", "Resumed", "Resumed"]
    assert not any(tmp_path.iterdir())
