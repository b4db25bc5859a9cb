import re

from tests.web.conftest import client, filled, read  # noqa: F401


def test_the_vram_answer_states_the_run_that_a_preset_makes_of_the_form(filled, client, read, tmp_path):  # noqa: F811
    config = "hosts: {box: {environments: {cpu: {}}}}\npresets: {short: {flags: {c: 2048, ts: 1/1}}}\n"
    (tmp_path / "gpubench.yaml").write_text(config)
    page = client.get("vram").text
    sweep = re.search(r'<option value="(\w+)"', page)[1]
    preset = re.search(r"<option>(short[^<]*)", page)[1]
    text = read("vram", sweep=sweep, preset=preset, context=32768, budget_gb=8)
    assert "For context 2,048, ubatch 512, KV f16, split 1/1: It takes" in text
    assert "the preset sets the context, in place of the form's" in text and "GPU 1" in text
