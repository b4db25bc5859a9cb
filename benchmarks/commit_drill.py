"""Does a night name the commit that slowed real llama.cpp, with nobody's help?

The source gets a git history of its own. After ten good nights, sixteen commits land in one day, and one of them
makes the CPU backend spin after each graph, which costs a tenth of its speed. Then it is reverted. In a second drill
the commits are harmless, and only the environment changes: a variable binds both threads to one core.

It needs a quiet machine. Where the nights differ by as much as the slowdown, the first night can miss it; the drill
reports that, and goes on for up to seven. One thread is quieter than two, but leaves out the second drill.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from drill_lab import Lab
from torch_jobs import say, target

from gpubench_ops.alerts.view import AlertView
from gpubench_ops.host.machine import cpu_name
from gpubench_ops.llama.build.source_files import files_in_archive, sync
from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model

_MOST_NIGHTS = 7
_BACKEND = "ggml/src/ggml-cpu/ggml-cpu.cpp"
_FAST = "    return ggml_graph_compute(cgraph, &cplan);\n"
_SLOW = """    const int64_t started = ggml_time_us();
    const enum ggml_status status = ggml_graph_compute(cgraph, &cplan);
    const int64_t until = ggml_time_us() + (ggml_time_us() - started) * LOST / (100 - LOST);
    while (ggml_time_us() < until) {}
    return status;
"""


def harmless(lab: Lab, count: int) -> None:
    """Each changes a source file, so each is a real build."""
    for _ in range(count):
        with (lab.repository / "ggml/src/ggml-threading.cpp").open("a") as file:
            file.write(f"// note {file.tell()}\n")
        lab.commit("Add a note on threading")


def code_drill(lab: Lab, slowdown_pct: int) -> bool:
    harmless(lab, 10)
    backend = lab.repository / _BACKEND
    if backend.read_text().count(_FAST) != 1:
        sys.exit(f"{_BACKEND} is not as this drill knows it: use the archive that `make demo` downloads")
    backend.write_text(backend.read_text().replace(_FAST, _SLOW.replace("LOST", str(slowdown_pct))))
    culprit = lab.commit("Let the workers settle after each graph")
    harmless(lab, 5)
    nights = nights_until(lab, lambda standing: culprits(standing) == [culprit])
    told = [culprit[:12] in message["title"] for message in lab.messages]
    met = target(
        f"one alert, delivered that night, names the commit; nights: {nights}, messages: {len(told)}",
        nights == 1 and told == [True],
    )
    lab.git("revert", "--no-edit", culprit)
    nights = nights_until(lab, lambda standing: all(alert.kind != "regression" for alert in standing))
    return target(f"the revert resolves it; nights: {nights}", bool(told and nights)) and met


def culprits(alerts: Sequence[AlertView]) -> list[str | None]:
    found = [alert.bisection.culprit if alert.bisection else None for alert in alerts]
    return [culprit.commit if culprit else None for culprit in found]


def environment_drill(lab: Lab, environment: dict[str, Any]) -> bool:
    lab.night()
    harmless(lab, 3)
    environment["variables"] = {"GOMP_CPU_AFFINITY": "0"}
    told = len(lab.messages)
    nights = nights_until(lab, lambda standing: len(lab.messages) > told)
    causes = [message["message"].splitlines()[0] for message in lab.messages[told:]]
    return target(f"the code is not blamed: {causes}; nights: {nights}", causes == ["Cause: environment"])


def nights_until(lab: Lab, done: Callable[[Sequence[AlertView]], bool]) -> int | None:
    """On a noisy machine one point proves little, so later nights may have to agree."""
    for night in range(1, _MOST_NIGHTS + 1):
        if done(lab.night().alerts):
            return night
        harmless(lab, 1)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", type=Path, required=True, help="an archive of llama.cpp's source")
    parser.add_argument("--slowdown", type=int, default=10, metavar="PCT", help="the speed that is lost")
    parser.add_argument("--threads", type=int, default=2, choices=(1, 2))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_gdn_model("tiny", folder / "gdn-tiny.gguf")
        environment: dict[str, Any] = {"source": "drill"}
        sizes = {"prompts": [512], "generations": [], "sweep_ubatches": [], "threads": arguments.threads}
        lab = Lab(
            folder,
            {"models": [str(folder / "gdn-tiny.gguf")], "environments": {"cpu": environment}},
            {"gdn": sizes},
        )
        sync(files_in_archive(arguments.source), folder / "tree")
        (lab.repository / ".git").rename(folder / "tree/.git")
        (folder / "tree").replace(lab.repository)
        lab.commit("Import llama.cpp")
        say(f"{cpu_name()}, CPU backend, threads: {arguments.threads}, a slowdown of {arguments.slowdown}%")
        for _ in range(10):
            harmless(lab, 1)
            lab.night()
        met = [code_drill(lab, arguments.slowdown)]
        if arguments.threads > 1:
            met.append(environment_drill(lab, environment))
        return not all(met)


if __name__ == "__main__":
    sys.exit(main())
