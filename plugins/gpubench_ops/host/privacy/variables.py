"""The environment variables and CMake options whose values may be shown."""

import re
from collections.abc import Mapping, Sequence

from gpubench_ops.host.privacy.keyed_hash import keyed_hash
from gpubench_ops.host.secrets import without_password
from gpubench_ops.records.hidden import HIDDEN
from gpubench_ops.records.patterns import matches

_KNOWN = {
    "llama.cpp": "GGML_* LLAMA_ARG_* LLAMA_*_DEBUG LLAMA_*_DISABLE LLAMA_SET_ROWS LLAMA_TRACE MTMD_*",
    "its CMake options": "CMAKE_* BUILD_SHARED_LIBS AMDGPU_TARGETS GPU_TARGETS LLAMA_BUILD_*",
    "NVIDIA": "CUDA_* CUBLAS* CUDNN_* NCCL_* __GL_* __NV_* NVIDIA_VISIBLE_DEVICES NVIDIA_DRIVER_CAPABILITIES"
    " NVIDIA_TF32_OVERRIDE",
    "AMD": "HIP_* HSA_* ROCR_* ROCM_* ROCBLAS_* HIPBLAS* MIOPEN_* RCCL_* TENSILE_* GPU_MAX_* GPU_DEVICE_ORDINAL"
    " AMD_VULKAN_ICD AMD_VK_* AMD_DEBUG AMD_LOG_LEVEL AMD_SERIALIZE_* AMD_DIRECT_DISPATCH AMD_COMGR_*",
    "Vulkan and Mesa": "VK_ICD_FILENAMES VK_*DRIVER_FILES VK_*LAYER* VK_LOADER_* VULKAN_SDK RADV_* ACO_* ANV_* NVK_*"
    " MESA_* LP_NUM_THREADS DRI_PRIME",
    "Intel": "SYCL_* ONEAPI_* ZE_* ZES_* UR_L0_* NEO_* DNNL_* ONEDNN_* MKL_* OCL_ICD_*",
    "threads and memory": "OMP_* GOMP_* KMP_* OPENBLAS_* BLIS_* MALLOC_* GLIBC_TUNABLES",
    "frameworks": "PYTORCH_* TORCH_* TORCHINDUCTOR_* TRITON_CACHE_DIR XLA_* TOKENIZERS_PARALLELISM PYTHONPATH",
    "the loader": "PATH LD_LIBRARY_PATH LD_PRELOAD LANG LC_*",
    "compilers": "CC CXX CUDACXX CUDAHOSTCXX CUDAARCHS HIPCXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CUDAFLAGS HIPFLAGS"
    " RUSTFLAGS GOFLAGS",
}
_KNOWN_NAME = re.compile("|".join(" ".join(_KNOWN.values()).split()).replace("*", r"\w*"))
# A family of names may hold a credential too, such as LLAMA_ARG_API_KEY.
_CREDENTIAL = re.compile(
    r"TOKEN(?!IZER|S)|SECRET|PASSW|PASSPHRASE|CRED|KEY|AUTH|COOKIE|WEBHOOK|(?<![A-Z])(?:PASS|PAT|PWD?)(?![A-Z])",
    re.IGNORECASE,
)
# So may a URL, a JSON document such as llama-server's list of MCP servers, or a compiler's -DAPI_KEY=...
_MAY_HOLD_ONE = re.compile(rf"://|\{{|(?:{_CREDENTIAL.pattern})[\w-]*=", re.IGNORECASE)


def names_a_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name))


def is_shown(name: str, value: str, listed: Sequence[str] = ()) -> bool:
    """`listed` holds the user's own patterns. A credential is shown only if it is listed by its whole name."""
    if not value or name in listed:
        return True
    is_known = bool(_KNOWN_NAME.fullmatch(name)) and not _MAY_HOLD_ONE.search(value)
    return (is_known or matches(listed, name)) and not names_a_credential(name)


def hidden_options(cmake: Mapping[str, str], listed: Sequence[str]) -> dict[str, str]:
    """Returns the CMake options that may not be shown. A switch always may."""
    return {k: v for k, v in cmake.items() if v.upper() not in ("ON", "OFF") and not is_shown(k, v, listed)}


def shown_value(name: str, value: str, listed: Sequence[str]) -> str:
    return without_password(value) if is_shown(name, value, listed) else HIDDEN


def fingerprint_value(name: str, value: str, listed: Sequence[str]) -> str:
    return without_password(value) if is_shown(name, value, listed) else keyed_hash(value)


def llama_setting(name: str, value: str) -> str:
    """Returns `name=value` for a key of llama.cpp's config.ini, or one of its variables."""
    return f"{name}={value if is_shown(f'LLAMA_ARG_{name}'.replace('-', '_'), value) else keyed_hash(value)}"
