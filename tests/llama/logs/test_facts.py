import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.llama.logs import facts as log_facts
from gpubench_ops.llama.logs.buffers import parse_buffers
from gpubench_ops.llama.logs.devices import UsedDevice, parse_banners, parse_device_list, used_devices
from gpubench_ops.llama.logs.facts import BuildLine

TWO_GPUS = """\
ggml_vulkan: 0 = Intel(R) Graphics (ARL) (Mesa) | uma: 1 | fp16: 1 | matrix cores: none
ggml_vulkan: 1 = NVIDIA GeForce RTX 5060 (NVIDIA) | uma: 0 | fp16: 1 | matrix cores: NV_coopmat2
"""
LOAD = """\
load_tensors: Vulkan0 model buffer size = {0} MiB
load_tensors: CPU_Mapped model buffer size = {0} MiB
llama_kv_cache: Vulkan0 KV buffer size = {0} MiB
llama_kv_cache: Vulkan0 KV buffer size = {0} MiB
llama_memory_recurrent: Vulkan0 RS buffer size = 19.27 MiB
sched_reserve: Vulkan0 compute buffer size = 46.12 MiB
sched_reserve: Vulkan_Host compute buffer size = 12.02 MiB
"""


@pytest.mark.parametrize(
    ("line", "build"),
    [
        ("main: build = 2145 (6c00a066)", BuildLine("6c00a066", 2145)),
        ("build: 6040 (66625159) with cc", BuildLine("66625159", 6040)),
        ("build: 66625159 (6040)", BuildLine("66625159", 6040)),
        ("build: 3c585b3 (1)", BuildLine("3c585b3", 1)),
        ("0.00.1 I build_info: b1-e77056f", BuildLine("e77056f", 1)),
        ("build      : b0-", BuildLine(None, 0)),
        ("build: unknown (0)", BuildLine(None, 0)),
        ("version: 0.2.0-dev (build 10586, commit b21e4de74)", BuildLine("b21e4de74", 10586)),
        ("file format = GGUF V3 (latest)", None),
    ],
)
def test_build_lines(line, build):
    assert log_facts.parse_build(line) == build


@pytest.mark.parametrize(
    ("tail", "name", "address"),
    [
        ("(RTX 5060 (NV)) (0000:C6:00.0)", "RTX 5060 (NV)", "0000:c6:00.0"),
        ("(RTX 5060 (NV)) (unknown id)", "RTX 5060 (NV)", None),
        ("(RTX 5060 (NV))", "RTX 5060 (NV)", None),
    ],
)
def test_the_device_used_is_not_the_first_announced(tail, name, address):
    log = TWO_GPUS + f"load: using device Vulkan1 {tail} - 7573 MiB free\n" * 2
    assert used_devices(log) == [UsedDevice("Vulkan1", name, address)]
    assert [banner.coopmat for banner in parse_banners(log)] == ["none", "NV_coopmat2"]


def test_an_old_log_shows_the_device_by_its_buffers():
    log = TWO_GPUS + "llm_load_tensors: Vulkan1 buffer size = 1900,00 MiB\n"
    assert used_devices(log) == [UsedDevice("Vulkan1", "NVIDIA GeForce RTX 5060 (NVIDIA)")]
    assert parse_buffers(log) == {"model_mib": 1900}
    assert used_devices(TWO_GPUS + "load_tensors: CPU model buffer size = 5.00 MiB") == []


@given(st.integers(1, 10**7), st.booleans(), st.booleans())
def test_only_the_real_load_counts(hundredths, dry_run, reserved_again):
    mib = hundredths / 100
    again = "sched_reserve: Vulkan0 compute buffer size = 46.12 MiB\n"
    log = LOAD.format("0.00") * dry_run + LOAD.format(f"{mib:.2f}") + again * reserved_again
    assert parse_buffers(log) == {
        "model_mib": mib,
        "kv_mib": round(2 * mib, 2),
        "recurrent_mib": 19.27,
        "compute_mib": 46.12,
        "host_model_mib": mib,
        "host_compute_mib": 12.02,
    }


def test_a_dry_run_alone_tells_nothing():
    assert parse_buffers(LOAD.format("0.00")) == {}


@pytest.mark.parametrize(
    ("lines", "mode"),
    [
        ([], "unknown"),
        (["(chunked) enabled"], "chunked"),
        (["(autoregressive) enabled", "(chunked) enabled"], "both"),
        (["(autoregressive) enabled", "(chunked) not supported, set to disabled"], "autoregressive"),
        (["(chunked) enabled", "(chunked) not supported, set to disabled"], "disabled"),
        (["support:"], "unknown"),
    ],
)
def test_gdn_mode(lines, mode):
    assert log_facts.gdn_mode("\n".join(f"sched_reserve: fused Gated Delta Net {x}" for x in lines)) == mode


def test_a_failed_load_has_no_load_time():
    assert log_facts.load_time_s("error: invalid argument: --no-mmap") is None
    assert log_facts.load_time_s("common_perf_print: load time = 0.00 ms") is None
    assert log_facts.load_time_s("llama_print_timings:  load time =  1500,00 ms") == 1.5


def test_real_excerpts(shared_data):
    def excerpt(name):
        return (shared_data / "llamacpp/excerpts" / name).read_text()

    numbers = [log_facts.parse_build(line).number for line in excerpt("build_lines.txt").splitlines()]
    assert numbers == [2145, 6040, 7643, 8382, 8830, 1, 0, 6264, 1, 10586]
    banners = parse_banners(excerpt("banners.txt"))
    assert [banner.id for banner in banners[8:]] == [
        "Vulkan1",
        "Vulkan0",
        "Vulkan0",
        "CUDA0",
        "CUDA0",
        "ROCm0",
    ]
    assert (banners[0].coopmat, banners[10].properties["fp16"]) == (None, "dot2")
    assert (banners[-1].name, banners[-1].properties["architecture"]) == ("Radeon 8060S Graphics", "gfx1151")
    listed = parse_device_list(excerpt("llama.cpp-21984_list_devices.txt"))
    assert [(d.id, d.total_mib) for d in listed] == [("CUDA0", 7708), ("Vulkan0", 11577), ("Vulkan1", 8151)]
    assert listed[1].name == "Intel(R) Graphics (ARL)"
    assert log_facts.gdn_mode(excerpt("llama.cpp-20377_gdn_disabled.txt")) == "disabled"


def test_a_real_log_with_a_dry_run(shared_data):
    log = (shared_data / "h100-vulkan/completion-c4096.log").read_text()
    assert parse_buffers(log) == {
        "model_mib": 952.03,
        "kv_mib": 48,
        "recurrent_mib": 19.27,
        "compute_mib": 46.12,
        "host_model_mib": 1,
        "host_compute_mib": 12.02,
        "host_output_mib": 0,
    }
    assert used_devices(log) == [UsedDevice("Vulkan0", "NVIDIA H100 80GB HBM3", "0000:00:06.0")]
    assert (log_facts.offloaded_layers(log), log_facts.gdn_mode(log)) == ((25, 25), "both")
    assert log_facts.load_time_s(log) == pytest.approx(0.6441)


def test_real_load_logs(shared_data):
    files = list(shared_data.glob("strix-halo/loadtime_results/*.log"))
    assert len(files) == 25
    for file in files:
        log = file.read_text()
        assert log_facts.parse_build(log).number in (6040, 6060, 6066)
        assert [d.id for d in used_devices(log)] == ["ROCm0" if "rocm" in file.name else "Vulkan0"]
        assert (log_facts.load_time_s(log) is not None) == ("load time" in log)


def test_a_draft_model_is_not_taken_for_the_main_one():
    def load(device, layers, attention):
        return (
            f"load: using device {device} (GPU) (unknown id) - 1 MiB free\n"
            f"load_tensors: offloaded {layers} layers to GPU\nllama_context: flash_attn = {attention}\n"
        ) + LOAD.format("100.00")

    main = load("Vulkan0", "37/37", "enabled")
    projector = "reserve_compute_meta: Vulkan0 compute buffer size = 999.00 MiB\n"
    for heading in ("loading draft model 'd.gguf'", "creating MTP draft context against the target model"):
        log = f"{main}srv load_model: {heading}\n{load('Vulkan1', '0/29', 'disabled')}{projector}"
        assert log_facts.offloaded_layers(log) == (37, 37)
        assert log_facts.context_settings(log) == {"flash_attn": 1}
        assert [device.id for device in used_devices(log)] == ["Vulkan0"]
        assert parse_buffers(log) == {name: 2 * mib for name, mib in parse_buffers(main).items()}
