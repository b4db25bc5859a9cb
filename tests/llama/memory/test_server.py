"""Predictions for llama-server, and under presets."""

from dataclasses import replace

import pytest

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.memory.calibration import Calibration, Peak
from gpubench_ops.llama.memory.flags import asked_run
from gpubench_ops.llama.memory.layout import memory_layout
from gpubench_ops.llama.memory.sweep import read_sweep
from gpubench_ops.llama.memory_fit import will_it_fit
from gpubench_ops.llama.memory_sizes import MIB, RunShape, exact_mib, kv_mib
from tests.llama.gguf_models import write_gguf
from tests.llama.simulated_sweeps import simulated_sweep

QWEN_9B = {
    "block_count": 32,
    "context_length": 262144,
    "embedding_length": 4096,
    "feed_forward_length": 12288,
    "attention.head_count": 16,
    "attention.head_count_kv": 4,
    "vocab_size": 248320,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.inner_size": 4096,
}
LING = {
    "block_count": 24,
    "embedding_length": 1536,
    "attention.head_count": 16,
    "kda.head_dim": 128,
    "attention.head_count_kv": [0, 0, 0, 1] * 6,
    "attention.key_length": 576,
    "attention.value_length": 128,
    "attention.key_length_mla": 192,
    "ssm.conv_kernel": 4,
}
SMALL = {"block_count": 6, "embedding_length": 128, "attention.head_count": 2, "context_length": 2**20}


@pytest.fixture
def layout_of(tmp_path):
    return lambda *model: memory_layout(read_metadata(write_gguf(tmp_path / "m.gguf", *model)))


def served(context, ubatch=512, slots=None, **flags):
    return asked_run(context, ubatch, "f16", slots, True, flags)


def test_a_server_reserves_no_logits_for_a_whole_ubatch(layout_of):
    fit = will_it_fit(layout_of("qwen35", QWEN_9B), served(8192, 2048, 1))
    assert (fit.kv_mib, fit.recurrent_mib) == (256, 50.25)  # as its log has them
    assert 416 <= fit.overhead_parts["compute"] < 600


def test_each_slot_of_a_hybrid_model_has_a_state(layout_of):
    fit = will_it_fit(layout_of("bailingmoe3", LING), served(8192, slots=8))
    assert (fit.kv_mib, fit.recurrent_mib) == (54, 154.12)


def test_a_unified_cache_holds_each_slots_window_once(layout_of):
    layout = layout_of("gemma3", SMALL | {"attention.sliding_window": 1024})
    cell = 2 * 2 * 128 / MIB
    assert kv_mib(layout, served(32768)) == cell * (32768 + 5 * (4 * 1024 + 512))
    assert kv_mib(layout, served(32768, slots=4)) == cell * (32768 + 5 * 4 * (1024 + 512))
    assert kv_mib(layout, served(32768, swa_full=1)) == cell * 6 * 32768


def test_a_presets_offload_and_cache_types_are_worked_out(layout_of):
    tensors = {f"blk.{n}.{name}.weight": (1024, 256) for n in range(6) for name in ("attn_q", "ffn_up_exps")}
    layout = layout_of("qwen3moe", SMALL, tensors | {"output.weight": (1024, 256)})

    def parts(**flags):
        fit = will_it_fit(layout, served(4096, **flags))
        return fit.model_mib, fit.kv_mib

    assert parts(n_threads=4) == (13, 12)
    assert parts(n_cpu_moe=2) == (11, 12)
    assert parts(n_gpu_layers=3) == (5, 4)
    assert parts(n_gpu_layers=3, n_cpu_moe=5, no_kv_offload=1) == (4, 0)
    assert parts(type_k="f32") == (13, 18)
    with pytest.raises(InputError, match="too old to tell the layers apart"):
        will_it_fit(layout.replace(layers=()), served(4096, n_cpu_moe=2))


def test_a_flag_that_is_not_modelled_gets_a_lower_bound_beyond_what_was_measured_under_it(layout_of):
    layout = layout_of("qwen35", QWEN_9B)
    plain, drafting = read_sweep(simulated_sweep(layout, 900)), served(4096, spec_type="draft-eagle3")
    bound = will_it_fit(layout, drafting, [plain], budget_mib=10**6)
    assert (bound.lower_bound, bound.fits, bound.max_context) == (True, None, None)
    assert bound.total_mib == pytest.approx(exact_mib(layout, drafting), abs=0.01)
    assert will_it_fit(layout, drafting, [plain], budget_mib=100).fits is False
    measured = replace(plain, calibration=Calibration(layout, [Peak(drafting, 2000)], logits_for_slots=True))
    known = will_it_fit(layout, drafting, [plain, measured], budget_mib=10**6)
    assert (known.total_mib, known.fits, known.max_context) == (2000, True, 4096)
    assert will_it_fit(layout, replace(drafting, context=8192), [measured], budget_mib=10**6).fits is None
    assert will_it_fit(layout, RunShape(4096), [plain, measured]).overhead_mib == 900
    with pytest.raises(InputError, match="tensor_buft_overrides takes can only be measured"):
        will_it_fit(layout, served(4096, tensor_buft_overrides="exps=CPU"), [plain])


def test_a_sweep_has_measured_nothing_of_a_flag_that_its_program_was_not_given(layout_of):
    layout, flags = layout_of("qwen35", QWEN_9B), {"spec_type": "draft-eagle3"}
    result = simulated_sweep(layout, 900)
    result = result.replace(
        job=result.job.replace(flags=flags), facts=result.facts | {"not_passed": list(flags)}
    )
    assert will_it_fit(layout, served(2048, slots=1, **flags), [read_sweep(result)]).lower_bound


def test_the_servers_own_peak_calibrates_it_and_an_old_build_keeps_its_logits(layout_of):
    layout, at = layout_of("qwen35", QWEN_9B), served(8192)
    swept = read_sweep(simulated_sweep(layout, 900))
    peak = Peak(at, exact_mib(layout, at) + 104 + 300)
    own = replace(swept, calibration=Calibration(layout, [peak], logits_for_slots=True))
    assert 416 + 300 <= will_it_fit(layout, served(8192, 2048, 1), [own, swept]).overhead_mib < 1250
    assert will_it_fit(layout, served(8192, 128), [own]).overhead_mib == 404  # no saving is measured
    old = will_it_fit(layout, served(8192, 2048, 1), [swept])
    assert old.overhead_mib > 2000
    assert any("before build 9460" in note for note in old.notes)


def test_a_server_on_several_gpus_grows_by_the_masks_of_each(layout_of):
    layout, small, large = layout_of("llama", SMALL, {"blk.0.a": (8, 32)}), served(4096), served(4096 + 65536)
    one, three = (
        Calibration(layout, [Peak(small, 900)], logits_for_slots=True, gpus=n, is_vulkan=True) for n in (1, 3)
    )
    assert [c.overhead(large).mib - c.overhead(small).mib for c in (one, three)] == [64, 3 * 4 * 64]


def test_a_sweep_does_not_see_the_copy_of_a_quantized_cache_that_a_full_context_takes(layout_of):
    layout = layout_of("qwen35", QWEN_9B)
    runs = [RunShape(context, kv_type=name) for context in (2048, 65536) for name in ("f16", "q8_0")]
    calibration = Calibration(layout, [Peak(run, exact_mib(layout, run) + 900) for run in runs])
    assert calibration.overhead(runs[-1]).mib == 900 + 65536 * 4 * 512 * 2 / MIB


def test_on_a_cpu_or_an_apu_the_prompt_cache_counts(layout_of):
    layout = layout_of("llama", SMALL)
    apu, cpu = simulated_sweep(layout, 100), simulated_sweep(layout, 100, name="cpu")
    apu = apu.replace(facts=apu.facts | {"shares_host_memory": True})
    for result, memory in ((apu, "shared"), (cpu, "host")):
        where = {"environment": result.job.environment.label, "budget_mib": 4000}
        fit = will_it_fit(layout, served(2048), [read_sweep(result)], **where)
        assert (fit.memory, fit.overhead_parts["prompt_cache"], fit.fits) == (memory, 8192, False)
        assert will_it_fit(layout, served(2048, cache_ram=512), [read_sweep(result)], **where).fits
        assert will_it_fit(layout, served(2048, cram=-1), [read_sweep(result)], **where).fits is None


@pytest.mark.parametrize(
    ("run", "peak_mib"),
    [
        (served(8192), 442.5),
        (served(32768), 985.6),
        (served(8192, 2048, 1), 735.4),
        (replace(served(65536), kv_type="q8_0"), 1126.6),
    ],
)
def test_an_old_servers_peak_at_one_size_bounds_those_at_others(layout_of, run, peak_mib):
    """The peaks are of SmolLM2-135M under build 9222, on an H200."""
    shape = {"block_count": 30, "embedding_length": 576, "feed_forward_length": 1536, "vocab_size": 49152}
    layout = layout_of("llama", shape | {"attention.head_count": 9, "attention.head_count_kv": 3})
    layout = layout.replace(gpu_weight_bytes=143_025_408)
    overhead = Calibration(layout, [Peak(served(2816), 324.4)], is_vulkan=True).overhead(run)
    assert peak_mib - 0.1 <= exact_mib(layout, run) + overhead.mib <= 1.25 * peak_mib


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q8_0", "q4_0"])
def test_nothing_fits_that_needs_more_than_a_run_that_ran_out_of_memory(layout_of, kv_type):
    layout = layout_of("qwen35", QWEN_9B)
    sweep = read_sweep(simulated_sweep(layout, 900, fails_at=16384))
    failed = will_it_fit(layout, RunShape(16384), [sweep]).total_mib
    for context in (4096, 12288, 16384, 32768, 131072):
        fit = will_it_fit(layout, RunShape(context, kv_type=kv_type), [sweep], budget_mib=10**6)
        assert fit.fits == (fit.total_mib < failed)
    assert will_it_fit(layout, RunShape(fit.max_context, kv_type=kv_type), [sweep]).total_mib < failed
