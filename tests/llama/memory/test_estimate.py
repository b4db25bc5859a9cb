"""The estimate without a sweep: the compute buffer, several GPUs, drafts, projectors and the prompt cache."""

import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.llama.gguf.header import Tensor
from gpubench_ops.llama.gguf.metadata import GgufFacts, read_metadata
from gpubench_ops.llama.logs.buffers import buffer_lines, is_host
from gpubench_ops.llama.memory.flags import asked_run
from gpubench_ops.llama.memory.host_side import prompt_cache_mib
from gpubench_ops.llama.memory.layout import MemoryLayout, memory_layout
from gpubench_ops.llama.memory.scratch import scratch
from gpubench_ops.llama.memory_fit import will_it_fit
from gpubench_ops.llama.memory_sizes import MIB, RunShape, exact_mib, layers_on
from gpubench_ops.llama.settings import parse_setting
from gpubench_ops.records.earlier_releases import upgraded
from tests.llama.gguf_models import write_gguf
from tests.llama.memory.test_layout import logged_model
from tests.llama.memory.test_server import QWEN_9B, SMALL


def layout_of(architecture, metadata, tensors_mib=None):
    sizes = tensors_mib or {"output.weight": 1}
    tensors = tuple(Tensor(name, (), 0, round(mib * MIB)) for name, mib in sizes.items())
    keys = {f"{architecture}.{key}": tuple(v) if isinstance(v, list) else v for key, v in metadata.items()}
    return memory_layout(GgufFacts(Path("m.gguf"), architecture, keys, tensors))


def served(flags):
    settings = dict(parse_setting(*flag.split("=")) for flag in flags.split())
    return asked_run(4096, 512, "f16", None, True, settings)


def reported(shared_data, name):
    return layout_of(**json.loads((shared_data / f"field/{name}.json").read_text()))


@pytest.mark.parametrize(
    ("name", "flags", "gib"),
    [
        ("gpt-oss-20b", "c=131072 ub=2048 ts=1/1/1", 7.40),
        ("granite-8b", "c=131072 ts=1/1/1", 1.88),
        ("qwen35-4b", "c=262144 ctk=q8_0 ctv=q8_0", 1.30),
        ("qwen35-35b-a3b", "c=32768 ncmoe=30", 0.60),
    ],
)
def test_reported_compute_buffers(shared_data, name, flags, gib):
    fit = will_it_fit(reported(shared_data, name), served(flags))
    assert gib <= fit.overhead_parts["compute"] / 1024 <= 1.15 * gib + 0.25


def test_sparse_attention_gets_a_lower_bound_and_the_size_of_an_unfused_indexer(shared_data):
    fit = will_it_fit(reported(shared_data, "deepseek-v4-flash"), served("c=1048576 np=1"), budget_mib=10**6)
    assert (fit.lower_bound, fit.fits) == (True, None)
    assert "65,536 MiB more" in fit.notes[0]  # 65.5 GiB were reported, with the rest of the graph


def test_older_builds_on_amd_gpus_took_no_more(shared_data):
    checked = 0
    for file in shared_data.glob("llamacpp/gdn_server_logs/*.log"):
        log = file.read_text()
        (printed,) = (b.mib for b in buffer_lines(log) if b.kind == "compute" and not is_host(b.device))
        run = RunShape(int(re.findall(r"n_ctx += (\d+)", log)[-1]))
        assert printed <= scratch(layout_of(*logged_model(log)), run, older=True).compute_mib, file
        checked += 1
    assert checked == 4


def test_each_term_of_the_compute_buffer():
    experts = {f"blk.{at}.ffn_up_exps.weight": 700 for at in range(32)}
    layout = layout_of("qwen35", QWEN_9B, experts | {"output.weight": 1})

    def of(flags, gpu=0):
        return scratch(layout, served(f"c=65536 {flags}"), gpu)

    assert [of(flags).masks for flags in ("", "ts=1/1", "ts=1/1 ncmoe=1", "fa=off")] == [64, 256, 64, 128]
    assert [of(flags).conversion for flags in ("", "ctk=q8_0", "ctk=q4_0 ctv=q4_0")] == [0, 128, 256]
    assert [of(flags).staged for flags in ("", "ncmoe=3", "nkvo=1", "ngl=5")] == [0, 700, 256, 956]
    assert (of("ts=1/1 ncmoe=30").staged, of("ts=1/1 ncmoe=30", 1).staged) == (700, 0)
    assert (of("").scores, of("fa=off").scores) == (0, 2048)


def test_without_flash_attention_every_layer_has_the_widest_values():
    layout = layout_of("deci", SMALL | {"block_count": 2, "attention.head_count_kv": [1, 2]})
    assert [will_it_fit(layout, served(flags)).kv_mib for flags in ("", "fa=off")] == [3, 3.5]


def test_a_layout_that_an_earlier_release_stored_cannot_size_attention_scores():
    then = layout_of("llama", SMALL).model_dump(exclude={"graph"}) | {
        "activation_bytes": 90000,
        "hidden_bytes": 9000,
    }
    stored = MemoryLayout(**upgraded({"job": {}, "facts": {"memory_layout": then}})["facts"]["memory_layout"])
    assert (stored.graph.widest, stored.graph.vocabulary) == (2250, 22500)
    assert [will_it_fit(stored, served(flags)).lower_bound for flags in ("", "fa=off")] == [False, True]


def test_layers_are_divided_by_number_with_the_output_and_those_for_mtp():
    layout = layout_of("glm4moe", SMALL | {"block_count": 8, "nextn_predict_layers": 1})
    assert [layers_on(layout, served("ts=1/1/1"), gpu) for gpu in range(3)] == [
        [0, 1, 2],
        [3, 4, 5],
        [6, 7, 8],
    ]
    assert [layers_on(layout, served("ts=3/0/1 ngl=4"), gpu) for gpu in range(3)] == [[5, 6, 7], [], [8]]


@given(st.lists(st.integers(1, 50), min_size=2, max_size=8), st.integers(0, 40), st.integers(0, 40))
def test_the_gpus_shares_add_up(shares, gpu_layers, cpu_experts):
    tensors = {f"blk.{at}.{name}": at + 1 for at in range(32) for name in ("a", "ffn_up_exps")}
    layout, offload = layout_of("qwen35", QWEN_9B, tensors), f"ngl={gpu_layers} ncmoe={cpu_experts}"
    run = served(f"{offload} ts={'/'.join(map(str, shares))}")
    each = [exact_mib(layout, run, gpu=gpu) for gpu in run.gpus]
    assert math.fsum(each) == pytest.approx(exact_mib(layout, served(offload)))


def test_mtp_adds_its_layer_and_a_state_for_each_drafted_token():
    keys = QWEN_9B | {"block_count": 33, "nextn_predict_layers": 1}
    layout = layout_of("qwen35", keys, {"blk.0.a": 1, "blk.32.a": 500})
    plain, drafting = (will_it_fit(layout, served(flags)) for flags in ("", "spec-type=draft-mtp"))
    assert (plain.recurrent_mib, drafting.recurrent_mib) == (201, 804)
    assert drafting.overhead_parts["draft"] > 500 + 16 and not drafting.lower_bound
    assert will_it_fit(layout.replace(mtp_layers=()), served("spec-type=draft-mtp")).lower_bound


def test_a_draft_model_has_the_whole_context_and_kv_types_of_its_own(tmp_path):
    draft, layout = write_gguf(tmp_path / "d.gguf", "llama", SMALL), layout_of("qwen35", QWEN_9B)
    cache = exact_mib(memory_layout(read_metadata(draft)), RunShape(2**20))

    def size(flags):
        return will_it_fit(layout, served(f"c=1048576 md={draft} {flags}")).overhead_parts["draft"]

    assert size("") == size("ctk=q4_0 ctv=q4_0") > cache > size("") - size("ctkd=q4_0 ctvd=q4_0") > cache / 2
    assert will_it_fit(layout, served(f"md={tmp_path}/gone.gguf")).lower_bound


def test_a_projector_is_sized_for_its_largest_image_or_else_is_a_lower_bound(tmp_path):
    def fit(kind, flags=""):
        keys = {
            "vision.embedding_length": 1152,
            "vision.feed_forward_length": 4304,
            "vision.projection_dim": 2560,
        }
        path = write_gguf(
            tmp_path / f"{kind}.gguf", "clip", keys | {"projector_type": kind}, {"v": (1024, 512)}
        )
        return will_it_fit(layout_of("qwen35", QWEN_9B), served(f"mmproj={path} {flags}"), budget_mib=10**6)

    large, small = (fit("qwen3vl_merger", flags) for flags in ("", "image-max-tokens=256"))
    assert large.fits and large.overhead_parts["projector"] > 4 * small.overhead_parts["projector"]
    assert "projector" not in fit("qwen3vl_merger", "no-mmproj-offload=true").overhead_parts
    assert (fit("novel").fits, fit("novel").overhead_parts) == (None, {"projector": 2})


def test_the_prompt_cache_holds_each_request_up_to_its_limit():
    dense, hybrid = layout_of("llama", SMALL), layout_of("qwen35", QWEN_9B)
    assert prompt_cache_mib(dense, served(""), [1024] * 21) == 21 * 3
    assert prompt_cache_mib(dense, served("cache-ram=10"), [1024] * 21) == 10
    assert prompt_cache_mib(dense, served("")) == prompt_cache_mib(None, served(""), [1]) == 8192
    assert prompt_cache_mib(dense, RunShape(4096)) == 0
    # Each slot's checkpoints are beside the cache, and outside its limit.
    assert prompt_cache_mib(hybrid, served("cram=0")) == 4 * 32 * 50.25
    assert prompt_cache_mib(hybrid, served("ctxcp=0"), [1024] * 2) == 2 * (32 + 50.25)
