"""Does a second container of an image find the shaders that the first compiled?

It runs real llama-bench on Vulkan twice, each time in a fresh podman container. Mesa's software driver will do.
"""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.common.targets import say, target
from gpubench_ops.host.supervisor import Command, supervise
from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model
from gpubench_ops.records import Place


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--image", required=True, help="with a Vulkan driver")
    parser.add_argument(
        "--bin-dir", type=Path, required=True, help="a Vulkan build of llama.cpp, on the host"
    )
    parser.add_argument("--options", type=shlex.split, default=[], help="for podman, such as a device")
    arguments = parser.parse_args()
    # llama.cpp passes over a software device unless it is named.
    variables = {"GGML_VK_VISIBLE_DEVICES": "0"}
    place = Place(kind="podman", image=arguments.image, options=arguments.options, variables=variables)
    with tempfile.TemporaryDirectory() as folder, supervise(place, None, whole_host=False) as supervisor:
        os.environ["GPUBENCH_HOME"] = folder
        write_gdn_model("tiny", model := Path(folder, "tiny.gguf"))
        argv = [arguments.bin_dir.absolute() / "llama-bench", "-m", model, "-p", "16", "-n", "2", "-r", "1"]
        seconds, cached = [], []
        for _ in range(2):
            finished = supervisor.run(Command(argv, "llama-bench", 1200, sampled=False))
            if not (finished.ok and "Vulkan" in finished.stdout):
                sys.exit(finished.text)
            seconds.append(finished.run.wall_s or 0)
            cached.append({path for path in Path(folder, "cache/shaders").rglob("*") if path.is_file()})
            say(f"{seconds[-1]:.1f} s; the cache has {len(cached[-1])} files")
    is_found = len(cached[0]) > 1 and cached[0] == cached[1]
    return not target(
        f"the second adds nothing, and takes {seconds[1] / seconds[0]:.2f} of the time", is_found
    )


if __name__ == "__main__":
    sys.exit(main())
