"""What differs among llama.cpp's backends. One that is not named here is taken to follow ggml's naming."""

import re

from gpubench_ops.records import Backend

KNOWN_BACKENDS = ("cpu", "vulkan", "cuda", "hip", "sycl")
_DEVICE_PREFIXES = {"vulkan": "Vulkan", "hip": "ROCm"}
_VENDORS = {"cuda": ("nvidia",), "hip": ("amd",), "vulkan": ("nvidia", "amd")}
# The newest first.
_CMAKE_SWITCHES = {
    "cuda": ("GGML_CUDA", "LLAMA_CUDA", "LLAMA_CUBLAS"),
    "hip": ("GGML_HIP", "GGML_HIPBLAS", "LLAMA_HIPBLAS"),
}


def device_prefix(backend: Backend) -> str:
    """Returns how llama.cpp's names for the backend's devices begin, as in `ROCm0`."""
    return _DEVICE_PREFIXES.get(backend, backend.upper())


def backend_of(device: str, expected: Backend = "cpu") -> Backend:
    """Returns the backend of a device, by llama.cpp's name for it.

    A name that is of no known backend may be the `expected` one's, as `GPUOpenCL` and `HTP0` are.
    """
    for backend in (*KNOWN_BACKENDS, "rpc"):
        if device.startswith(device_prefix(backend)):
            return backend
    return re.sub(r"\d+$", "", device).lower() if expected in KNOWN_BACKENDS else expected


def monitored_vendors(backend: Backend) -> tuple[str, ...]:
    """Returns the makers of the GPUs that the backend drives, and that gpubench has telemetry for."""
    return _VENDORS.get(backend, ())


def cmake_switches(backend: Backend) -> tuple[str, ...]:
    """Returns the names that the CMake option which builds a backend has had, the newest first."""
    return _CMAKE_SWITCHES.get(backend, (f"GGML_{backend.upper()}", f"LLAMA_{backend.upper()}"))
