"""With the suites of `gpubench init`: is a slowdown at depth alone, a broken chat template or a leak named?

Every number is from real llama.cpp. A commit's "build" is a script that starts the given programs. After the
unchanged nights, eight commits land in one day, and each fault begins with another of them. Each unchanged
night also shows what the points at depth, chat and the soak add to a night's length.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.common.drill_lab import Lab
from benchmarks.common.faults import preloading
from benchmarks.common.llama_jobs import llama_parser
from benchmarks.common.targets import say, target
from benchmarks.drills.gpu_alert_drill import write_program
from gpubench_ops.records import Purpose
from gpubench_ops.starter_config import Found, starter_config
from gpubench_ops.suites.server.real_use import TESTS
from gpubench_ops.warehouse.results import read_results
from gpubench_ops.warehouse.tables.results import ResultRow

_COMMITS = 8
# It never opens the assistant's turn. Replies still come, and have the right form.
_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
_FAULTS = {  # the variable that plants each, and the start of the test that must show it
    "depth": ("SLOW_BEYOND=1000", "tg32 @ d"),
    "template": (f"LLAMA_ARG_CHAT_TEMPLATE={_TEMPLATE}", "chat-template"),
    "leak": ("LEAK_KIB=200", "soak"),
}


def write_build(lab: Lab, bin_dir: Path, *variables: str) -> None:
    write_program(lab, bin_dir, *variables)
    script = lab.repository / "programs/llama-perplexity"
    script.write_text(script.with_name("llama-server").read_text().replace("llama-server", script.name))
    script.chmod(0o755)
    with (lab.repository / "CMakeLists.txt").open("a") as targets:
        targets.write(f"add_custom_target({script.name})\n")


def adds_at_most_half(lab: Lab) -> bool:
    with lab.warehouse.reading() as session:
        stored = read_results(session, ResultRow.purpose.in_([Purpose.NIGHTLY.value, Purpose.CONTROL.value]))
    results, tonight = [one.result for one in stored], max(one.result.job.night for one in stored)
    # A result that pools others takes no time, and repeats their runs.
    results = [
        r for r in results if r.job.night == tonight and r.measurements and r.finished_at > r.started_at
    ]
    whole_s, added_s = sum((r.finished_at - r.started_at).total_seconds() for r in results), 0.0
    for result in results:
        own = (m for m in result.measurements if m.test in TESTS or "@ d" in m.test)
        added_s += sum(result.runs[at].wall_s or 0 for at in {at for m in own for at in m.runs})
    rest_s = whole_s - added_s
    return target(
        f"they add {added_s:.1f} s to {rest_s:.1f} s: {added_s / rest_s:.0%}", added_s <= rest_s / 2
    )


def names_each(lab: Lab, arguments: argparse.Namespace, always: list[str]) -> bool:
    faults = {name: _FAULTS[name] for name in arguments.fault or _FAULTS}
    starts = dict(zip(random.sample(range(_COMMITS), len(faults)), faults, strict=True))
    planted, commits = [], {}
    for index in range(_COMMITS):
        planted += [faults[starts[index]][0]] if index in starts else []
        write_build(lab, arguments.bin_dir, *always, *planted)
        commits[lab.commit(f"Change {index + 1}")] = starts.get(index)
    named: dict[str | None, set[str]] = {}
    for alert in lab.night():
        culprit = alert.bisection and alert.bisection.culprit
        fault = commits.get(culprit.commit) if culprit else None
        named.setdefault(fault, set()).update(one.test or "" for one in alert.series)
    met = [
        target(f"{fault}: its commit is named, on {tests}", any(one.startswith(test) for one in tests))
        for fault, (_, test) in faults.items()
        for tests in [sorted(named.get(fault, ()))]
    ]
    return target(f"nothing else is raised: {sorted(named.get(None, ()))}", None not in named) and all(met)


def main() -> int:
    parser = llama_parser(__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--nights", type=int, default=3, help="unchanged ones")
    parser.add_argument("--confirm-minutes", type=float, help="each night's time for re-runs")
    parser.add_argument("--fault", action="append", choices=_FAULTS)
    parser.add_argument("--suites", type=yaml.safe_load, help="in place of init's, to try the script out")
    arguments = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as name:
        host = {
            "gpus": {} if arguments.backend == "cpu" else {"gpu0": {}},
            "models": [str(arguments.model.absolute())],
            "environments": {"drill": {"source": "drill", "backend": arguments.backend}},
        }
        lab = Lab(Path(name), host, yaml.safe_load(starter_config(Found((), (), (), None, "cpu")))["suites"])
        lab.config["suites"] = arguments.suites or lab.config["suites"]
        lab.config["alerts"]["confirm_minutes"] = arguments.confirm_minutes
        always = [preloading(Path(name))]
        always += [f"OMP_THREAD_LIMIT={arguments.threads}"] if arguments.threads else []
        met = []
        for night in range(arguments.nights):
            # Other programs, so the control runs.
            write_build(lab, arguments.bin_dir, *always, f"NIGHT={night}")
            lab.commit(f"Change nothing on night {night}")
            lab.night()
            met.append(adds_at_most_half(lab))
        met.append(target(f"{arguments.nights} unchanged nights send: {len(lab.messages)}", not lab.messages))
        say("Eight commits land.")
        return not (names_each(lab, arguments, always) and all(met))


if __name__ == "__main__":
    sys.exit(main())
