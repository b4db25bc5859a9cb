"""On a real GPU: do presets go through whole nights, and is a slowdown under just one of them named?

It runs a KV axis (f16, q8_0 and q4_0) and a partial offload. As in gpu_alert_drill.py, a commit's "build" is a script
around the given llama.cpp. After some unchanged nights eight commits land, and from one of them on the script
preloads a library that slows it whenever the cache is q8_0.
"""

import random
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.common.drill_lab import Lab, culprits
from benchmarks.common.faults import preloading
from benchmarks.common.llama_jobs import llama_parser
from benchmarks.common.targets import say, target
from benchmarks.drills.gpu_alert_drill import write_program
from gpubench_ops.host.gpus import find_gpus

_COMMITS = 8
_PRESETS = {"kv": {"flags": {"ctk": ["f16"]}}, "offload": {"flags": {"ngl": 23}}} | {
    name: {"flags": {"ctk": name, "ctv": name}} for name in ("q8_0", "q4_0")
}


def plant(lab: Lab, slowdown_pct: float) -> None:
    script = lab.repository / "programs/llama-bench"
    variables = shlex.join([preloading(lab.folder), f"SLOW_PCT={slowdown_pct}"])
    script.write_text(
        script.read_text().replace("\n", f'\ncase "$*" in *q8_0*) export {variables};; esac\n', 1)
    )


def main() -> int:
    parser = llama_parser(__doc__)
    parser.add_argument("--slowdown", type=float, default=15, metavar="PCT")
    parser.add_argument("--nights", type=int, default=8, help="unchanged ones")
    arguments = parser.parse_args()
    say(", ".join(f"{gpu.identity.name}, driver {gpu.fingerprint()['driver']}" for gpu in find_gpus()))
    host = {
        "gpus": {"gpu0": {}},
        "models": [str(arguments.model.absolute())],
        "environments": {"drill": {"source": "drill", "backend": "vulkan"}},
    }
    sizes = {"prompts": [512], "generations": [], "sweep_ubatches": [], "kernel_prompt": None}
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), host, {"gdn": {**sizes, "threads": arguments.threads}})
        lab.config["presets"], lab.config["alerts"]["confirm_minutes"] = _PRESETS, 3
        write_program(lab, arguments.bin_dir)
        for night in range(arguments.nights):
            lab.commit(f"Change nothing on night {night}")
            lab.night()
        quiet = target(
            f"{arguments.nights} unchanged nights send nothing: {len(lab.messages)}", not lab.messages
        )
        slow_at, commits = random.Random(0).randrange(_COMMITS), []
        for index in range(_COMMITS):
            if index == slow_at:
                plant(lab, arguments.slowdown)
            commits.append(lab.commit(f"Change {index + 1}"))
        alerts = lab.night()
    named = culprits(alerts) == [commits[slow_at]] and [len(a.series) for a in alerts] == [1]
    unmoved = alerts[0].unmoved_settings if alerts else ()
    met = [
        target("the commit is named, for q8_0 alone", named and alerts[0].flags.get("type_k") == "q8_0"),
        target(f"the other settings are shown as holding: {len(unmoved)}", len(unmoved) == len(_PRESETS) - 1),
    ]
    return not (quiet and all(met))


if __name__ == "__main__":
    sys.exit(main())
