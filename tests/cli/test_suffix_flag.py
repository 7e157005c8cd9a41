from infill_models import with_markers

import sluice


def test_generate_fills_in_between_piped_text_and_the_suffix(run, tiny_model, tmp_path):
    model = with_markers(tiny_model("llama3"), tmp_path)
    with sluice.Engine(model, device="cpu") as engine:
        expected = engine.generate("the gate\n  wa", suffix="\nis open", temperature=0, max_tokens=6)
    command = ["generate", "-m", model, "--device", "cpu", "--temp", 0, "--max-tokens", 6, "--suffix"]
    assert run(*command, "\nis open", "wa", "-", "--json", stdin="the gate\n  ").json["text"] == expected
    assert run(*command, "is open", "", "--json").json["text"]
    refused = run(*command, "b", "a", "--system", "Be brief.")
    assert refused.code and "--suffix uses no chat template" in refused.err
