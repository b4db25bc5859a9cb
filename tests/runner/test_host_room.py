from types import SimpleNamespace

import pytest

from gpubench_ops.llama.memory_sizes import RunShape
from gpubench_ops.runner.host_room import why_llama_is_too_large


@pytest.fixture
def refusal(gdn_model):
    """Asks about a server on an APU with 2,000 MiB free."""

    def ask(requests, flags=None, **inside):
        gpu = SimpleNamespace(shares_host_memory=True, room_mib=lambda: 2000)
        job = SimpleNamespace(
            model=SimpleNamespace(path=gdn_model),
            environment=SimpleNamespace(backend="vulkan"),
            flags=flags or {},
        )
        bench = SimpleNamespace(supervisor=SimpleNamespace(gpu=gpu), job=job)
        return why_llama_is_too_large(bench, RunShape(4096, server=True), {**job.flags, **inside}, requests)

    return ask


def test_a_server_needs_room_for_the_prompts_that_it_saves(refusal):
    assert refusal([600] * 20) is None
    assert "has room for 1,940" in refusal([4000] * 500)
    assert refusal([4000] * 500, {"cache_ram": 100}) is None
    assert refusal(None)


def test_a_draft_model_counts_though_a_container_knows_it_by_another_name(refusal, gdn_model, tmp_path):
    draft = tmp_path / "draft.gguf"
    with draft.open("wb") as file:
        file.write(gdn_model.read_bytes())
        file.truncate(2 << 30)
    assert refusal([], {"md": str(draft)}, md="/models/draft.gguf")
    assert refusal([], {"md": str(gdn_model)}, md="/models/draft.gguf") is None
