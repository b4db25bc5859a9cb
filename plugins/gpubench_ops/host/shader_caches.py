"""The variables that keep a driver from compiling the same shaders twice."""

FOLDER_VARIABLES = (
    *(
        "MESA_SHADER_CACHE_DIR",
        "AMD_VK_PIPELINE_CACHE_PATH",
        "AMD_COMGR_CACHE_DIR",
        "MIOPEN_CUSTOM_CACHE_DIR",
    ),
    *(
        "__GL_SHADER_DISK_CACHE_PATH",
        "CUDA_CACHE_PATH",
        "TRITON_CACHE_DIR",
        "SYCL_CACHE_DIR",
        "NEO_CACHE_DIR",
    ),
)

_NAME = "gpubench"
_AT_ONCE = 16  # two servers on each of eight GPUs
# NVIDIA's driver keeps a cache for each program's name. A process that finds its file in use takes the next number,
# and reads the others only if they are listed.
ONE_FOR_ALL_PROGRAMS = {
    "__GL_SHADER_DISK_CACHE_APP_NAME": _NAME,
    "__GL_SHADER_DISK_CACHE_READ_ONLY_APP_NAME": ";".join(f"{_NAME}{number}" for number in range(_AT_ONCE)),
}
