"""Why a process failed, from its log and exit code."""

import re
import signal

from gpubench_ops.llama.logs.text import plain_lines
from gpubench_ops.records import Status


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


_OUT_OF_MEMORY = _any_of(
    r"(?:cudaMalloc|hipMalloc)\w* failed: out of memory",
    r"(?:CUDA|ROCm|HIP|Hip)(?: error:)? '?out of memory",
    r"failed to allocate \S+ buffer of size",
    r"failed to allocate buffer (?:of size|for (?:kv|rs) cache)",
    r"unable to allocate \S+ buffer",
    r"insufficient memory \(attempted to allocate",
    r"Device memory allocation of size \d+ failed",
    r"ErrorOutOf(?:Device|Host)Memory",
    r"radv/amdgpu: Failed to allocate a buffer",
    r"HSA_STATUS_ERROR_OUT_OF_RESOURCES",
    r"CUBLAS_STATUS_ALLOC_FAILED",
    r"std::bad_alloc",
)
_RECOVERED = _any_of(r"retrying without pipeline parallelism", r"[Ff]ailed to allocate .{0,40}pinned memory")
_DEVICE_LOST = _any_of(
    r"vk::DeviceLostError",
    r"ErrorDeviceLost",
    r"VK_ERROR_DEVICE_LOST",
    r"ggml_vulkan: device lost",
    r"HW Exception by GPU",
    r"GPU has fallen off the bus",
    r"the launch timed out and was terminated",
)
_UNSUPPORTED = _any_of(
    r"error: (?:invalid|unknown) (?:argument|parameter for argument)",
    r"error while handling argument",
    r"unknown (?:model architecture|pre-tokenizer type)",
    r"is not supported by llama-cli",
    r"V cache quantization requires flash_attn",
    r"quantized V cache (?:was requested, but this )?requires [Ff]lash",
    r"cache type \w+ with block size \d+ does not divide",
    r"has invalid ggml type",
    r"no kernel image is available",
)
_ENVIRONMENT = _any_of(
    r"^Error: (?:failed to (?:start|initialize|invoke|inspect) |unable to (?:find user|start container))",
    r"^Error: .*(?:no such container|no container with name|container \S+ not found|OCI runtime)",
    r"^Error: .*(?:image not known|command \S+ not found|can only create exec sessions|initializing source)",
    r"^Error: (?:crun|runc|stat /dev/)",
    r"Error response from daemon",
    r"Cannot connect to the Docker daemon",
    r"permission denied while trying to connect to the [Dd]ocker",
    r"executable file (?:\S+ )?not found",
    r": command not found",
    r"^(?:\S*/)?(?:sh|bash|dash|env): .*(?:not found|No such file or directory|Permission denied)",
    r"error while loading shared libraries",
    r"symbol lookup error",
    r"version `[^']+' not found",
    r"failed to open GGUF file",
    r"^Failed to connect to \S+:\d+",
    r"invalid device: ",
)
_FAULT = _any_of(
    r"Memory access fault by GPU",
    r"HSA_STATUS_ERROR",
    r"\b(?:CUDA|ROCm) error(?::|$)",
    r"\bHip error:",
    r"GGML_ASSERT\(.*\) failed",
    r"Remote RPC server crashed",
    r"error loading model",
)
_GAVE_UP = _any_of(
    r"(?:failed|unable) to (?:load model|create context)",
    r"failed to (?:decode (?:prompt|generation) batch|run (?:prompt|gen|depth))",
    r"terminate called",
    r"ggml_abort",
    r"Segmentation fault|Illegal instruction|\(core dumped\)",
    r"failed \(exit \d+\)",
)
_NO_GPU = _any_of(
    r"ggml_vulkan: No devices found",
    r"failed to initialize (?:CUDA|ROCm|MUSA)",
    r"no (?:CUDA|ROCm)-capable device is detected",
    r"no usable GPU found",
)
# A cause comes before its effects: a wrong device is also a rejected flag, and a lost one also aborts.
_CAUSES = (
    # RADV then gives the device up.
    (Status.OUT_OF_MEMORY, _any_of("Not enough memory for command submission")),
    (Status.DEVICE_LOST, _DEVICE_LOST),
    (Status.OUT_OF_MEMORY, _OUT_OF_MEMORY),
    (Status.ENVIRONMENT_ERROR, _ENVIRONMENT),
    (Status.UNSUPPORTED, _UNSUPPORTED),
    (Status.CRASHED, _FAULT),
    (Status.CRASHED, _GAVE_UP),
)
_MODEL_METADATA = re.compile(r": - kv +\d+:")
_LONGEST_LINE = 500
_LINES_OF_ONE_ALLOCATION = 8


def classify(text: str, exit_code: int | None) -> tuple[Status, str | None]:
    """Returns a llama.cpp process's status, and the line that shows it or else what the exit code means.

    An exit code of None is unknown, and a negative one is a signal. `ok` says only that nothing failed: whether
    there is a result, and whether the GPU gave it, is for the caller to judge.
    """
    lines = _lines(text)
    if exit_code == 0 and not any(p.search(line) for p in (_DEVICE_LOST, _FAULT, _GAVE_UP) for line in lines):
        return Status.OK, None  # start-up scripts and drivers complain of much that does no harm
    for status, pattern in _CAUSES:
        for line in lines:
            if pattern.search(line):
                return status, line
    return _from_exit_code(exit_code, lines) if exit_code else (Status.OK, None)


def classify_any_program(text: str, exit_code: int | None) -> tuple[Status, str | None]:
    """Classifies a process that need not be llama.cpp.

    Any program may report a fault and carry on, so with exit code 0 only the GPU's own faults count.
    """
    status, detail = classify(text, exit_code)
    excused = exit_code == 0 and status not in (Status.DEVICE_LOST, Status.OUT_OF_MEMORY)
    return (Status.OK, None) if excused else (status, detail)


def gave_up_without_a_cause(text: str) -> bool:
    """Tells whether llama-bench said only that a step failed. It gives the cause only when it is verbose."""
    return "failed to" in (classify(text, 1)[1] or "")


def no_gpu_line(text: str) -> str | None:
    """The line in which a backend says that it found no GPU. Another backend may have found one."""
    return next((line for line in _lines(text) if _NO_GPU.search(line)), None)


def _lines(text: str) -> list[str]:
    """Returns a log's lines, without the model's own text and the failed allocations that llama.cpp recovered
    from.
    """
    lines: list[str] = []
    for raw in plain_lines(text):
        line = raw.strip()[:_LONGEST_LINE]
        if _RECOVERED.search(line):
            recent = lines[-_LINES_OF_ONE_ALLOCATION:]
            lines[-_LINES_OF_ONE_ALLOCATION:] = [old for old in recent if not _OUT_OF_MEMORY.search(old)]
        elif line and not _MODEL_METADATA.search(line):
            lines.append(line)
    return lines


def _from_exit_code(exit_code: int, lines: list[str]) -> tuple[Status, str]:
    number = -exit_code if exit_code < 0 else exit_code - 128  # as a shell or container reports a signal
    if number == signal.SIGKILL:
        return (
            Status.OUT_OF_MEMORY,
            "killed by SIGKILL, which the kernel sends when the host runs out of memory",
        )
    if number in list(signal.Signals):
        return Status.CRASHED, f"killed by {signal.Signals(number).name}"
    status = Status.ENVIRONMENT_ERROR if exit_code in (125, 126, 127) else Status.CRASHED
    return status, f"exit code {exit_code}: {lines[-1]}" if lines else f"exit code {exit_code}"
