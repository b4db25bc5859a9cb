"""For how long does the device stand idle between two jobs of a night: under Airflow, and under `gpubench run`?

Both run the same night of small real llama.cpp jobs, each in a state folder of its own. A gap runs from the end of one
job to the start of the next, by their stored results. The target is under 5 s.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.common.targets import say, target
from gpubench_ops.airflow.local import LocalAirflow
from gpubench_ops.host.machine import cpu_name
from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model
from gpubench_ops.records import Result

_LIMIT_S = 900


def under_airflow(config: Path, home: Path, port: int) -> None:
    with LocalAirflow(config, port).running() as components:
        deadline = time.monotonic() + _LIMIT_S
        while not any(home.glob("reports/*/report.md")) and time.monotonic() < deadline:
            components.check()
            time.sleep(1)


def gaps_s(home: Path, count: int) -> list[float]:
    results = [Result.model_validate_json(path.read_bytes()) for path in home.glob("results/*/result.json")]
    results = sorted((result for result in results if result.job.suite), key=lambda result: result.started_at)
    if len(results) != count or any(result.status.is_failure for result in results):
        sys.exit(f"{home} has {[result.status.value for result in results]}, and not {count} good results")
    return [(after.started_at - before.finished_at).total_seconds() for before, after in pairwise(results)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bin-dir", type=Path, required=True, help="a CPU build of llama.cpp")
    parser.add_argument("--models", type=int, default=6)
    parser.add_argument("--port", type=int, default=8089)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, gaps = Path(name), {}
        (folder / "models").mkdir()
        for number in range(arguments.models):
            write_gdn_model("tiny", folder / f"models/tiny-{number}.gguf")
        host = {
            "models": ["models"],
            "environments": {"here": {"bin_dir": str(arguments.bin_dir.absolute())}},
        }
        small = {"prompts": [16], "generations": [4], "sweep_ubatches": [], "repeats": 1, "threads": 1}
        config = folder / "gpubench.yaml"
        config.write_text(
            json.dumps({"hosts": {"box": host}, "suites": {"gdn": small, "load_time": {"repeats": 1}}})
        )
        os.environ.pop("GPUBENCH_WAREHOUSE", None)
        for way in ("run", "airflow"):
            os.environ["GPUBENCH_HOME"] = str(folder / way)
            if way == "run":
                subprocess.run(
                    [sys.executable, "-m", "gpubench_ops", "run", "--config", config], capture_output=True
                )
            else:
                under_airflow(config, folder / way, arguments.port)
            gaps[way] = gaps_s(folder / way, 2 * arguments.models)
            say(
                f"{cpu_name()}, {way}: median {statistics.median(gaps[way]):.2f} s, longest {max(gaps[way]):.2f} s"
            )
    return not target("no gap under Airflow is over 5 s", max(gaps["airflow"]) < 5)


if __name__ == "__main__":
    sys.exit(main())
