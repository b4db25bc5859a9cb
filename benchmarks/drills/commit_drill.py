"""Does a night name the commit that slowed real llama.cpp, with nobody's help?

The source gets a git history of its own. After ten good nights, sixteen commits land in one day, and one of them
makes the CPU backend spin after each graph, which costs a tenth of its speed. Then it is reverted. Each further run
repeats this on the same history. In a last drill the commits are harmless, and only the environment changes: a
variable binds both threads to one core. One thread is quieter than two, but leaves that drill out.

A run succeeds if one delivered message names the commit within `--nights`, and no other commit is ever named.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.common.drill_lab import Lab, culprits
from benchmarks.common.targets import say, target
from gpubench_ops.alerts.view import AlertView
from gpubench_ops.host.machine import cpu_name
from gpubench_ops.llama.build.source_files import files_in_archive, sync
from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model

_MOST_NIGHTS = 7
_SUCCESSES = 0.8
_BACKEND = "ggml/src/ggml-cpu/ggml-cpu.cpp"
_FAST = "    return ggml_graph_compute(cgraph, &cplan);\n"
_SETTING = "ggml/src/ggml-cpu/settle.h"
_SLOW = """#include "settle.h"
    const int64_t started = ggml_time_us();
    const enum ggml_status status = ggml_graph_compute(cgraph, &cplan);
    const int64_t until = ggml_time_us() + (ggml_time_us() - started) * SETTLE_PCT / (100 - SETTLE_PCT);
    while (ggml_time_us() < until) {}
    return status;
"""


def harmless(lab: Lab, count: int) -> None:
    """Each changes a source file, so each is a real build."""
    for _ in range(count):
        with (lab.repository / "ggml/src/ggml-threading.cpp").open("a") as file:
            file.write(f"// note {file.tell()}\n")
        lab.commit("Add a note on threading")


def llama_lab(folder: Path, archive: Path, threads: int) -> Lab:
    """Returns a lab that builds this llama.cpp for the CPU, and measures a tiny model's prompt speed."""
    write_gdn_model("tiny", folder / "gdn-tiny.gguf")
    sizes = {"prompts": [512], "generations": [], "sweep_ubatches": [], "threads": threads}
    host = {"models": [str(folder / "gdn-tiny.gguf")], "environments": {"cpu": {"source": "drill"}}}
    lab = Lab(folder, host, {"gdn": sizes})
    sync(files_in_archive(archive), folder / "tree")
    (lab.repository / ".git").rename(folder / "tree/.git")
    (folder / "tree").replace(lab.repository)
    lab.commit("Import llama.cpp")
    return lab


def set_cost(lab: Lab, slowdown_pct: int) -> str:
    """Sets what the slow commit costs. It is in a file of its own, so that commit still reverts cleanly."""
    (lab.repository / _SETTING).write_text(f"#define SETTLE_PCT {slowdown_pct}\n")
    return lab.commit(f"Set the time for settling to {slowdown_pct}%")


def slow_commit(lab: Lab) -> str:
    backend = lab.repository / _BACKEND
    if backend.read_text().count(_FAST) != 1:
        sys.exit(f"{_BACKEND} is not as this drill knows it: use the archive that `make demo` downloads")
    backend.write_text(backend.read_text().replace(_FAST, _SLOW))
    return lab.commit("Let the workers settle after each graph")


def code_drill(lab: Lab, within: int) -> bool:
    before, told = random.randrange(16), len(lab.messages)
    harmless(lab, before)
    culprit = slow_commit(lab)
    harmless(lab, 15 - before)
    nights = nights_until(lab, lambda standing: any(culprits(standing)), within)
    named = [message["title"] for message in lab.messages[told:] if "commit" in message["title"]]
    met = target(
        f"the commit is named; nights: {nights}, messages: {len(lab.messages) - told}",
        [culprit[:12] in title for title in named] == [True],
    )
    lab.git("revert", "--no-edit", culprit)
    nights = nights_until(lab, lambda standing: not culprits(standing))
    return target(f"after the revert nothing is open; nights: {nights}", bool(nights)) and met


def environment_drill(lab: Lab) -> bool:
    lab.night()
    harmless(lab, 3)
    lab.host["environments"]["cpu"]["variables"] = {"GOMP_CPU_AFFINITY": "0"}
    told = len(lab.messages)
    nights = nights_until(lab, lambda standing: len(lab.messages) > told)
    causes = [message["message"].splitlines()[0] for message in lab.messages[told:]]
    return target(f"the code is not blamed: {causes}; nights: {nights}", causes == ["Cause: environment"])


def nights_until(
    lab: Lab, done: Callable[[Sequence[AlertView]], bool], most: int = _MOST_NIGHTS
) -> int | None:
    return lab.nights_until(done, most, lambda: harmless(lab, 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", type=Path, required=True, help="an archive of llama.cpp's source")
    parser.add_argument("--slowdown", type=int, default=10, metavar="PCT", help="the speed that is lost")
    parser.add_argument("--threads", type=int, default=2, choices=(1, 2))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--nights", type=int, default=2, help="within which the commit must be named")
    arguments = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        lab = llama_lab(Path(folder), arguments.source, arguments.threads)
        say(f"{cpu_name()}, CPU backend, threads: {arguments.threads}, a slowdown of {arguments.slowdown}%")
        set_cost(lab, arguments.slowdown)
        for _ in range(10):
            harmless(lab, 1)
            lab.night()
        met = [target(f"ten good nights send nothing: {len(lab.messages)}", not lab.messages)]
        wins = sum(code_drill(lab, arguments.nights) for _ in range(arguments.runs))
        met.append(target(f"{wins} runs of {arguments.runs} succeed", wins >= _SUCCESSES * arguments.runs))
        if arguments.threads > 1:
            met.append(environment_drill(lab))
        return not all(met)


if __name__ == "__main__":
    sys.exit(main())
