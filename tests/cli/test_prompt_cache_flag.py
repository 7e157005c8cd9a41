"""--prompt-cache, on the command line."""

import json

from tiny_models import CORPUS

from sluice.cli import main


def test_generate_resumes_an_earlier_run_and_plan_counts_the_buffers(tiny_model, tmp_path, capsys):
    flags, cached = ["-m", str(tiny_model("llama3")), "--prompt-cache", str(tmp_path)], []
    for _ in range(2):
        assert main(["generate", *flags, "--max-tokens", "2", "--json", CORPUS]) == 0
        cached.append(json.loads(capsys.readouterr().out)["cached_tokens"])
    assert cached[0] == 0 < cached[1]
    assert main(["plan", *flags]) == 0
    assert "prompt cache buffers" in capsys.readouterr().out.lower()
