import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.llama.logs.vulkan_timings import (
    KernelTime,
    kernel_times,
    op_time,
    repetition_times,
    total_us,
)


@given(st.lists(st.tuples(st.integers(1, 10**5), st.floats(0.01, 1e5)), min_size=1, max_size=5))
def test_blocks_add_up(blocks):
    log = "".join(
        f"Vulkan Timings:\nGATED_DELTA_NET: {calls} x {us:g} us = {calls * us:g} us\nTotal time: 1 us.\n"
        for calls, us in blocks
    )
    [time] = kernel_times(log).values()
    assert time.calls == sum(calls for calls, _ in blocks)
    assert time.total_us == pytest.approx(sum(calls * us for calls, us in blocks), rel=1e-5)


def test_an_op_includes_its_fusions_but_not_its_namesakes():
    kernels = kernel_times(
        "Vulkan Timings:\nGATED_DELTA_NET: 2 x 1 us = 2 us\nGDN_CPY GATED_DELTA_NET: 2 x 3 us = 6 us\n"
        "MUL_MAT f16 m=1, n=2: 1 x 5 us = 5 us (1.5 GFLOPS/s)\nADD: 2 x 1 us = 2"
    )
    assert op_time(kernels, "GATED_DELTA_NET") == KernelTime(4, 8)
    assert op_time(kernels, "MUL") is op_time(kernels, "ADD") is None


def test_real_logs_of_every_age(shared_data):
    old, no_gdn, exponents, h100 = (
        kernel_times((shared_data / name).read_text())
        for name in (
            "llamacpp/vk_perf/llama.cpp-13761_2025-05_ms_label.txt",
            "llamacpp/vk_perf/2026-08_full_no_gdn.txt",
            "llamacpp/vk_perf/llama.cpp-18467_2026-01_exponents.txt",
            "h100-vulkan/perf-logger.log",
        )
    )
    assert old["ADD"].mean_us == pytest.approx(263.644)
    assert exponents["CONCAT"].total_us == 1.13529e6
    assert op_time(no_gdn, "FLASH_ATTN_EXT") and op_time(no_gdn, "GATED_DELTA_NET") is None
    assert op_time(h100, "GATED_DELTA_NET").mean_us == pytest.approx(259.42, abs=0.01)


def graph(us):
    kernels = f"ADD: 2 x {us} us = {2 * us} us\nMUL: 1 x 10 us = 10 us"
    return f"-----\nVulkan Timings:\n{kernels}\nTotal time: {2 * us + 10} us.\n"


PROFILE = "".join(
    f"llama-bench: benchmark {line}\n{''.join(map(graph, graphs))}"
    for line, graphs in {
        "1/2: starting": [],
        "1/2: warmup prompt run": [9000],
        "1/2: prompt run 1/2": [100],
        "1/2: prompt run 2/2": [110],
        "2/2: starting": [],
        "2/2: warmup generation run": [9000],
        "2/2: generation run 1/2": [1, 2],
        "2/2: generation run 2/2": [3, 4],
    }.items()
)
TOTALS = {"pp8": [210, 230], "tg2": [26, 34]}


def totals(log):
    return {test: list(map(total_us, runs)) for test, runs in repetition_times(log, list(TOTALS), 2).items()}


def test_repetitions_leave_out_the_warm_up_wherever_a_row_lands():
    for at in range(len(PROFILE)):
        assert totals(PROFILE[:at] + '{"build_commit": "abc1234", "avg_ts": 1}\n' + PROFILE[at:]) == TOTALS


def test_a_build_that_prints_no_totals():
    assert totals("\n".join(line for line in PROFILE.split("\n") if "Total" not in line)) == TOTALS


@pytest.mark.parametrize("gap", [1, 25, 90, 400, len(PROFILE)])
def test_a_log_that_is_cut_or_capped_anywhere_gives_no_wrong_number(gap):
    for at in range(len(PROFILE)):
        note = f"\n[gpubench left out {gap} bytes here]\n" if gap < len(PROFILE) else ""
        assert totals(PROFILE[:at] + note + PROFILE[at + gap :]).items() <= TOTALS.items()


def test_a_lost_line_is_noticed():
    assert totals(PROFILE.replace("ADD: 2 x 110 us", "")) == {"tg2": [26, 34]}
