"""The output and server suites on this machine's real llama.cpp: false alarms, cost, memory and latency.

With several --bin-dir, the nights take them in turn, as an environment that is upgraded in place.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sqlalchemy import true

from benchmarks.common.drill_lab import Lab
from benchmarks.common.targets import say, target
from gpubench_ops.alerts.wording import title
from gpubench_ops.host.endpoint import Endpoint, free_port
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.host.machine import cpu_name
from gpubench_ops.llama.memory.sweep import read_sweep
from gpubench_ops.llama.memory_fit import will_it_fit
from gpubench_ops.night.inventory import backend_of_programs
from gpubench_ops.records import Purpose, Result, Status
from gpubench_ops.runner.passage import passage
from gpubench_ops.runner.server_client import Client
from gpubench_ops.warehouse.results import read_results

_GENERATED = 64
# A prediction errs high, but by no more than the larger of these.
_MOST_HIGH, _MOST_HIGH_MIB = 0.1, 128
_SERVED = (
    {"context": 32768},
    {"context": 8192, "n_ubatch": 2048, "parallel": 1},
    {"context": 65536, "type_k": "q8_0", "type_v": "q8_0"},
    {"context": 131072},
    {"context": 49152, "n_ubatch": 1024, "parallel": 8},
    {"context": 16384, "n_ubatch": 128, "type_k": "q4_0", "type_v": "q4_0"},
)


def nightly(lab: Lab, suite: str) -> list[Result]:
    with lab.warehouse.reading() as session:
        results = [stored.result for stored in read_results(session, true())]
    return [r for r in results if (r.job.suite, r.job.purpose) == (suite, Purpose.NIGHTLY)]


def quiet(lab: Lab, arguments: argparse.Namespace) -> bool:
    lab.config["suites"] = {name: json.loads(getattr(arguments, name)) for name in arguments.suites}
    for night in range(arguments.rounds):
        lab.host["environments"]["here"]["bin_dir"] = str(arguments.bin_dir[night % len(arguments.bin_dir)])
        for alert in lab.night():
            say(f"  open: {title(alert)}")
    results = [result for name in arguments.suites for result in nightly(lab, name)]
    divergences = [
        m.value for r in results for m in r.measurements if m.metric == "kl_divergence" and m.value
    ]
    say(f"the largest KL divergence is {max(divergences, default=0):.2g}")
    all_ran = target(f"all {len(results)} jobs succeed", {r.status for r in results} == {Status.OK})
    return (
        target(f"{arguments.rounds} nights send nothing: {len(lab.messages)}", not lab.messages) and all_ran
    )


def cost(lab: Lab, _: argparse.Namespace) -> bool:
    lab.config["suites"] = {"output": {}, "gdn": {}}
    lab.night()
    last = (nightly(lab, suite)[-1] for suite in ("output", "gdn"))
    output, gdn = ((result.finished_at - result.started_at).total_seconds() for result in last)
    return target(f"output takes {output:.1f} s, and gdn {gdn:.1f} s", output <= gdn)


def memory(lab: Lab, _: argparse.Namespace) -> bool:
    """The usual server job calibrates, and the other sizes are held out."""
    lab.config["suites"] = {"server": {"repeats": 1}}
    lab.config["presets"] = {f"p{at}": {"flags": flags} for at, flags in enumerate([{}, *_SERVED])}
    lab.night()
    del lab.config["presets"]
    results = {json.dumps(result.job.flags): result for result in nightly(lab, "server")}
    usual, met = read_sweep(results.pop("{}")), []
    for flags, result in results.items():
        own = read_sweep(result)
        if not (own and usual):
            return target(f"{flags}: {result.detail}", False)
        run, layout = own.calibration.first, own.calibration.layout
        peak = own.need_mib(run)
        fit = will_it_fit(layout, run, [usual], environment="here")
        predicted = fit.total_mib - fit.overhead_parts.get("prompt_cache", 0)
        error = 100 * (predicted / peak - 1)
        is_close = peak <= predicted <= peak + max(_MOST_HIGH * peak, _MOST_HIGH_MIB)
        met.append(target(f"{flags}: peak {peak:,.0f} MiB, predicted {error:+.1f}%", is_close))
    return all(met)


def curl_ms(port: int, prompt: list[int]) -> tuple[float, float]:
    """Returns the time to the first token and for each later one. The server's answer begins with its first token."""
    body = {"prompt": prompt, "n_predict": _GENERATED, "cache_prompt": False, "stream": True}
    body |= {"temperature": 0, "top_k": 1, "seed": 1, "ignore_eos": True}
    curl = "curl -sN -H Expect: --trace-time --trace-ascii - -o /dev/null".split()  # noqa: SIM905
    trace = subprocess.check_output(
        [*curl, "-d", json.dumps(body), f"http://127.0.0.1:{port}/completion"], text=True
    ).splitlines()
    sent, first, last = (
        sum(60**at * float(part) for at, part in enumerate(reversed(line.split()[0].split(":"))))
        for line in (
            next(line for line in trace if "=> Send header" in line),
            next(line for line in trace if "<= Recv data" in line),
            next(line for line in reversed(trace) if "<= Recv data" in line),
        )
    )
    return 1000 * (first - sent), 1000 * (last - first) / (_GENERATED - 1)


def own_ms(port: int, prompt: list[int]) -> tuple[float, float]:
    reply = Client(Endpoint(Path(), port)).stream(prompt, _GENERATED)
    return reply.ttft_ms, reply.tpot_ms


def latency(_: Lab, arguments: argparse.Namespace) -> bool:
    """Our client and curl take turns at going first. No prompt is sent twice: the server answers a repeat sooner."""
    port, ratios = free_port(), []
    command = [arguments.bin_dir[0] / "llama-server", "-m", arguments.model, "--alias", "own"]
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)], stderr=subprocess.DEVNULL
    ) as server:
        try:
            client = Client(Endpoint(Path(), port))
            while not client.is_ready("own") and server.poll() is None:
                time.sleep(0.1)
            tokens = client.tokenize(passage(None, 514 + 2 * arguments.rounds), at_start=True)
            for number in range(arguments.rounds + 1):
                turns = enumerate((own_ms, curl_ms)[:: (-1) ** number], start=2 * number)
                took = {timed: timed(port, tokens[at : at + 512]) for at, timed in turns}
                ratios.append([own / curl for own, curl in zip(took[own_ms], took[curl_ms], strict=True)])
        finally:
            server.kill()
    ttft, tpot = (100 * (statistics.median(own) - 1) for own in zip(*ratios[1:], strict=True))
    return target(
        f"against curl: first token {ttft:+.1f}%, per token {tpot:+.1f}%", max(abs(ttft), abs(tpot)) <= 3
    )


def main() -> int:
    checks = {check.__name__: check for check in (quiet, cost, memory, latency)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--bin-dir", type=lambda text: Path(text).absolute(), action="append", required=True)
    parser.add_argument("--model", type=Path, required=True, help="a trained model")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--suites", nargs="+", default=["output", "server"], help="those of `quiet`")
    for suite in ("output", "server"):
        parser.add_argument(f"--{suite}", default="{}", metavar="JSON", help="its settings in `quiet`")
    arguments = parser.parse_args()
    backend, gpus = backend_of_programs(arguments.bin_dir[0]), find_gpus()
    say(f"{gpus[0].identity.name if gpus else cpu_name()}, {backend}, {arguments.model.name}")
    host = {"models": [str(arguments.model.absolute())], "gpus": {"gpu0": {}}}
    host["environments"] = {"here": {"backend": backend, "bin_dir": str(arguments.bin_dir[0])}}
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), host, {})
        return not all([checks[name](lab, arguments) for name in arguments.checks])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
