"""The adapter that the benchmark of LoRA writes."""

import lora


def test_the_adapter_changes_every_matmul_of_the_layers(load, tiny_model, tmp_path):
    lora.write_adapter(tiny_model("qwen3_5"), 16, tmp_path / "adapter.gguf")
    loaded = load("cpu", "qwen3_5", lora=tmp_path / "adapter.gguf")._loaded
    assert len(loaded.loop._runner.adapted[0].ops._updates) == len(loaded.plan.dry_run.target.matmuls)
