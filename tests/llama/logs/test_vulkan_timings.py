import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.llama.logs.vulkan_timings import KernelTime, kernel_times, op_time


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
