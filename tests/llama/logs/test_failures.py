import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.llama.logs.failures import classify, no_gpu_line
from gpubench_ops.records import Status

LINES = {
    "alloc: allocating 9.00 MiB on device 0: cudaMalloc failed: out of memory": Status.OUT_OF_MEMORY,
    "CUDA error: out of memory": Status.OUT_OF_MEMORY,
    "radv/amdgpu: Failed to allocate a buffer:": Status.OUT_OF_MEMORY,
    "what():  vk::Queue::submit: ErrorDeviceLost": Status.DEVICE_LOST,
    "HW Exception by GPU node-1 (Agent handle: 0x1) reason :GPU Hang": Status.DEVICE_LOST,
    "Memory access fault by GPU node-1": Status.CRASHED,
    "error: invalid argument: --no-mmap": Status.UNSUPPORTED,
    "error loading model: unknown model architecture: 'qwen35'": Status.UNSUPPORTED,
    "Error: failed to start container llama-vulkan-radv": Status.ENVIRONMENT_ERROR,
    "llama-bench: error while loading shared libraries: libhipblas.so.2": Status.ENVIRONMENT_ERROR,
    "sh: 1: llama-bench: not found": Status.ENVIRONMENT_ERROR,
}
RECOVERED = "cudaMalloc failed: out of memory\nallocation failed, retrying without pipeline parallelism\n"
HARMLESS = st.sampled_from(
    [
        RECOVERED,
        "rocBLAS error: No hipBLASLt solution found\n",
        "hipBLASLt error: Heuristic Fetch Failed!\n",
        "ggml_vulkan: Device memory allocation of size 9 failed.\n"
        "ggml_vulkan: Failed to allocate pinned memory (ErrorOutOfDeviceMemory)\n",
        "llama_model_loader: - kv  3: general.description str = CUDA error: out of memory\n",
    ]
)
LABELS = {
    "ok": Status.OK,
    "truncated": Status.OK,
    "gpu_hang": Status.DEVICE_LOST,
    "vk_device_lost": Status.DEVICE_LOST,
    "vk_": Status.OUT_OF_MEMORY,
    "toolbox": Status.ENVIRONMENT_ERROR,
    "rpc_connect": Status.ENVIRONMENT_ERROR,
    "": Status.CRASHED,
}


@given(st.sampled_from(list(LINES)), st.lists(HARMLESS), st.sampled_from([None, 1, 134, -6]))
def test_the_cause_is_named_rather_than_its_effect(line, before, exit_code):
    log = "".join(before) + f"\x1b[31m{line}\x1b[0m\r\nmain: error: failed to load model\n"
    assert classify(log, exit_code) == (LINES[line], line)


@given(st.lists(HARMLESS), st.sampled_from([None, 0]))
def test_warnings_are_not_failures(lines, exit_code):
    assert classify("".join(lines), exit_code) == (Status.OK, None)


@pytest.mark.parametrize(
    ("exit_code", "status", "words"),
    [
        (137, Status.OUT_OF_MEMORY, "SIGKILL"),
        (-9, Status.OUT_OF_MEMORY, "SIGKILL"),
        (-11, Status.CRASHED, "SIGSEGV"),
        (127, Status.ENVIRONMENT_ERROR, "exit code 127"),
        (3, Status.CRASHED, "exit code 3"),
    ],
)
def test_a_silent_failure_is_told_by_its_exit_code(exit_code, status, words):
    found, detail = classify(RECOVERED, exit_code)
    assert found == status
    assert words in detail


def test_a_wrapper_that_exits_0_hides_no_crash():
    assert classify("ggml_vulkan: device lost on Vulkan0", 0)[0] == Status.DEVICE_LOST
    assert classify("bash: nvm: command not found", 0) == (Status.OK, None)


def test_a_missing_gpu_is_reported_apart():
    line = "ggml_cuda_init: failed to initialize ROCm: no ROCm-capable device is detected"
    assert (classify(line, 0), no_gpu_line(f"start\n{line}\n")) == ((Status.OK, None), line)
    assert no_gpu_line("ggml_vulkan: Found 1 Vulkan devices:") is None


def test_real_logs_match_their_folders(shared_data):
    files = list(shared_data.glob("strix-halo/bench_md/*/*/*.log"))
    assert len(files) == 63
    for file in files:
        status = next(status for label, status in LABELS.items() if file.parts[-3].startswith(label))
        assert classify(file.read_text(), None)[0] == status, file


@pytest.mark.parametrize(
    ("pattern", "status"),
    [
        ("llamacpp/excerpts/*_oom_[cl]*.txt", Status.OUT_OF_MEMORY),
        ("llamacpp/excerpts/*runtime_oom.txt", Status.OUT_OF_MEMORY),
        ("h100-vulkan/completion-oom.log", Status.OUT_OF_MEMORY),
        ("llamacpp/excerpts/*recovered.txt", Status.OK),
        ("llamacpp/excerpts/*no_gpu.txt", Status.OK),
        ("llamacpp/gdn_server_logs/*", Status.OK),
        ("h100-vulkan/completion-c*", Status.OK),
        ("strix-halo/bench_jsonl/odd_stderr/*", Status.OK),
    ],
)
def test_other_real_logs(shared_data, pattern, status):
    assert {classify(file.read_text(), None)[0] for file in shared_data.glob(pattern)} == {status}
