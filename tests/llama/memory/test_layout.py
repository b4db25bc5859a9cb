import csv
import json
import re

import pytest

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.logs.buffers import parse_buffers
from gpubench_ops.llama.memory.layout import MemoryLayout, UnknownArchitecture, memory_layout
from gpubench_ops.llama.memory.prediction import predict
from gpubench_ops.llama.memory_sizes import RunShape, kv_mib, model_mib
from tests.llama.gguf_models import write_gguf

SMALL = {"block_count": 2, "embedding_length": 64, "attention.head_count": 2}
QWEN_3_6 = {
    "block_count": 40,
    "embedding_length": 2048,
    "attention.head_count": 16,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.inner_size": 4096,
}


@pytest.fixture
def layout_of(tmp_path):
    return lambda *model: memory_layout(read_metadata(write_gguf(tmp_path / "m.gguf", *model)))


def logged_model(log):
    """The architecture and whole-number metadata that llama.cpp printed while loading."""
    name = re.search(r"general\.architecture str += (\S+)", log)[1]
    keys = {key: json.loads(value) for key, value in re.findall(rf" {name}\.(\S+) u32 += (\d+)", log)}
    return name, keys | {"vocab_size": int(re.search(r"n_vocab += (\d+)", log)[1])}


def test_a_hybrid_model_pays_for_its_attention_layers_only(layout_of):
    predicted = predict(layout_of("qwen35moe", QWEN_3_6), RunShape(66816))
    assert (predicted.kv_mib, round(predicted.recurrent_mib, 2)) == (1305, 62.81)


def test_layers_for_speculative_decoding_cost_nothing(layout_of):
    keys = SMALL | {"block_count": 3, "nextn_predict_layers": 1}
    with_head = layout_of("glm4moe", keys, {"blk.1.a": (8, 32), "blk.2.a": (8, 32)})
    assert with_head.replace(mtp_layers=()) == layout_of("glm4moe", SMALL, {"blk.1.a": (8, 32)})


def test_heads_can_differ_by_layer_and_default_to_the_query_heads(layout_of):
    assert kv_mib(layout_of("llama", SMALL), RunShape(4096)) == 2
    assert kv_mib(layout_of("deci", SMALL | {"attention.head_count_kv": [1, 0]}), RunShape(4096)) == 0.5


def test_embeddings_are_on_the_gpu_only_as_the_output_layer(layout_of):
    tensors = {"token_embd.weight": (4096, 64), "blk.0.a": (8192, 64)}
    tied, untied = (
        layout_of("llama", SMALL, tensors),
        layout_of("llama", SMALL, tensors | {"output.weight": (4096, 64)}),
    )
    assert [
        model_mib(layout, RunShape(512), on_gpu=gpu) for layout in (tied, untied) for gpu in (True, False)
    ] == [
        3,
        3,
        3,
        4,
    ]


def test_a_layout_survives_json(layout_of):
    layout = layout_of("gemma3", SMALL | {"attention.sliding_window": 512})
    assert MemoryLayout.model_validate_json(layout.model_dump_json()) == layout


def test_what_is_not_understood_is_refused(layout_of):
    with pytest.raises(UnknownArchitecture, match="'llada' is not known"):
        layout_of("llada", SMALL)
    with pytest.raises(InputError, match=r"m\.gguf: mamba\.ssm\.conv_kernel is missing"):
        layout_of("mamba", SMALL)
    with pytest.raises(InputError, match="1 values for 2 layers"):
        layout_of("llama", SMALL | {"attention.head_count_kv": [1]})
    with pytest.raises(InputError, match="cannot be q8_0"):
        kv_mib(layout_of("llama", SMALL | {"attention.key_length": 80}), RunShape(512, kv_type="q8_0"))


def test_published_buffer_sizes(shared_data, layout_of):
    logs = {"Qwen3.6": "vulkan_qwen36_32k_f16.log", "Qwen3-N": "vulkan_qwen3next_32k_f16.log"}
    layouts = {
        name: layout_of(*logged_model((shared_data / "llamacpp/gdn_server_logs" / file).read_text()))
        for name, file in logs.items()
    }
    rows = list(csv.DictReader((shared_data / "llamacpp/vram/gdn_buffer_sizes.csv").read_text().splitlines()))
    assert len(rows) == 22
    for row in rows:
        run = RunShape(int(row["n_ctx"]), int(row["n_ubatch"]), row["type_k"], int(row["n_seq_max"]))
        predicted = predict(layouts[row["model"][:7]], run)
        assert predicted.kv_mib == pytest.approx(float(row["kv_mib"]), abs=0.011)
        assert predicted.recurrent_mib == pytest.approx(float(row["rs_mib"]), abs=0.011)


def test_the_caches_of_real_models_on_real_gpus(shared_data, layout_of):
    architectures = set()
    for file in shared_data.glob("strix-halo/loadtime_results/*.log"):
        log = file.read_text()
        if printed := parse_buffers(log).get("kv_mib"):
            layout = layout_of(*logged_model(log))
            assert kv_mib(layout, RunShape(4096)) == printed, file
            architectures.add(layout.architecture)
    assert architectures == {"gemma3", "llama4", "qwen2", "qwen3moe"}
