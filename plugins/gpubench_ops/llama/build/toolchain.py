"""The compilers and build tools that a place has."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.errors import BadEnvironment
from gpubench_ops.home import state_folder
from gpubench_ops.host.launchers import Docker
from gpubench_ops.host.supervisor import Supervisor
from gpubench_ops.records import Backend, Place, Recipe

_BACKEND_COMPILERS: dict[Backend, tuple[str, ...]] = {
    "vulkan": ("glslc",),
    "cuda": ("nvcc",),
    "hip": ("hipconfig",),
    "sycl": ("icpx",),
}
# With one of these CMake finds the backend's compiler, wherever it is.
_SDK_SETTINGS = re.compile(r"CUDA|HIP|ROCM|VULKAN", re.IGNORECASE)
_LOCATION = re.compile(r"(?:ROOT|PATH|HOME|SDK|CXX|COMPILER|EXECUTABLE)$")
# CUDA and ROCm install off the PATH.
EXTEND_PATH = 'PATH="$PATH:${CUDA_HOME:-/usr/local/cuda}/bin:${ROCM_PATH:-/opt/rocm}/bin"'
_ASK = rf"""{EXTEND_PATH}
version() {{ "$@" --version 2>&1 | grep -m1 '[0-9]\.[0-9]'; }}
[ -d "$1" ] && echo "has folder"
cxx=$2; shift 2
for name in c++ g++ clang++; do [ -z "$cxx$CXX" ] && command -v $name >/dev/null && cxx=$name; done
set -f; cxx=${{cxx:-$CXX}}
if command -v "$cxx" >/dev/null; then echo "tool c++: $(version "$cxx")"
elif command -v "${{cxx%% *}}" >/dev/null; then echo "tool c++: $(version $cxx)"; fi
for tool in "$@"; do command -v "$tool" >/dev/null && echo "tool ${{tool##*/}}: $(version "$tool")"; done
for tool in cmake ninja make ccache; do command -v $tool >/dev/null && echo "has $tool"; done
echo "setting cc=$(version ${{CC:-cc}})"
env | grep -E '^(CC|CXX|CUDACXX|CUDAHOSTCXX|CUDAARCHS|HIPCXX|(C|CXX|CPP|LD|CUDA|HIP)FLAGS)=' | sed 's/^/setting /'
true"""

# llama.cpp leaves out the shaders of any extension that its glslc lacks, and says so only in CMake's chatter.
SHADER_EXTENSIONS = ("GL_KHR_cooperative_matrix", "GL_NV_cooperative_matrix2", "GL_EXT_integer_dot_product")
SPIRV_HEADERS = "SPIRV-Headers"
_ASK_VULKAN = rf"""PATH="${{VULKAN_SDK:+$VULKAN_SDK/bin:}}$PATH"
for name in "$@"; do
  printf '#version 460\n#extension %s : require\nvoid main() {{}}\n' "$name" |
    glslc -fshader-stage=compute --target-env=vulkan1.3 -o /dev/null - 2>&1 | grep -q 'not supported' && echo "$name"
done
echo '#include <spirv/unified1/spirv.hpp>' | ${{CXX:-c++}} -I"$VULKAN_SDK/include" -E -x c++ - >/dev/null 2>&1 ||
  echo {SPIRV_HEADERS}
true"""


@dataclass(frozen=True)
class Toolchain:
    description: str
    helpers: frozenset[str]  # they change how fast a build goes, not what it gives
    settings: tuple[str, ...] = ()  # such as CXXFLAGS, from the config or inherited


class MissingTools(BadEnvironment):
    """A place cannot build llama.cpp until `fix` is done."""

    def __init__(self, finding: str, fix: str) -> None:
        super().__init__(f"{finding}. {fix}")
        self.finding, self.fix = finding, fix


def with_our_tools(place: Place) -> Place:
    """Returns the place to build in."""
    if place.kind == "docker" and place.container:  # a later --user of the config's own wins
        return place.replace(options=[*Docker(place).as_this_user(), *place.options])
    if place.kind != "host":
        return place
    # CMake and Ninja are installed beside this Python. A PATH that the user chose keeps its order.
    beside = str(Path(sys.executable).parent)
    path = place.variables.get("PATH", os.environ.get("PATH", os.defpath)).split(os.pathsep)
    path = [*path, beside] if "PATH" in place.variables or beside in path else [beside, *path]
    return place.replace(variables={**place.variables, "PATH": os.pathsep.join(path)})


def find_toolchain(supervisor: Supervisor, backend: Backend, recipe: Recipe) -> Toolchain:
    """Returns the place's compilers and build tools. Raises MissingTools if it cannot build."""
    image = supervisor.launcher.prepare()
    chosen = {name: value for name, value in sorted(recipe.cmake.items()) if name.endswith("_COMPILER")}
    cxx = chosen.pop("CMAKE_CXX_COMPILER", "")
    compilers = [*_BACKEND_COMPILERS.get(backend, ()), *chosen.values()]
    answer = supervisor.script_output(_ASK, state_folder("builds"), cxx, *compilers, label="toolchain")
    tools = dict(re.findall(r"^tool (\S+): (.*?)\r?$", answer, re.MULTILINE))
    helpers = frozenset(re.findall(r"^has (\w+)", answer, re.MULTILINE))
    settings = tuple(sorted(re.findall(r"^setting (.*?)\r?$", answer, re.MULTILINE)))
    place = supervisor.launcher.place
    _check_tools(place, backend, {*tools, *helpers}, [*recipe.cmake, *place.variables, *os.environ])
    description = "; ".join([*dict.fromkeys(tools.values()), *([f"image {image[:19]}"] if image else [])])
    return Toolchain(description, helpers - {"folder"}, settings)


def _check_tools(place: Place, backend: Backend, found: set[str], settings: list[str]) -> None:
    located = any(_SDK_SETTINGS.search(name) and _LOCATION.search(name) for name in settings)
    needed = {
        "C++ compiler": "c++" in found,
        "cmake": "cmake" in found,
        "make or ninja": bool({"make", "ninja"} & found),
        **{
            f"{name} (for {backend})": located or name in found
            for name in _BACKEND_COMPILERS.get(backend, ())
        },
    }
    where = place.container or place.image or " ".join(place.prefix[:1]) or "this host"
    if lacking := [name for name, present in needed.items() if not present]:
        raise MissingTools(
            f"llama.cpp cannot be built: {where} has no {', no '.join(lacking)}",
            "Install what is missing, name a container that has it under `build_in`,"
            " or give a prebuilt llama.cpp as `bin_dir`",
        )
    if "folder" not in found:
        raise MissingTools(f"{where} does not see {state_folder('builds')}", "Mount it at that path")


def lacking_for_vulkan(supervisor: Supervisor, recipe: Recipe) -> list[str]:
    """Returns which of SHADER_EXTENSIONS and SPIRV_HEADERS a place lacks, unless CMake is told where to look."""
    if any(
        re.search("VULKAN|SPIRV|PREFIX_PATH", name.upper().removeprefix("GGML_VULKAN"))
        for name in recipe.cmake
    ):
        return []
    return supervisor.script_output(_ASK_VULKAN, *SHADER_EXTENSIONS, label="shaders").split()
