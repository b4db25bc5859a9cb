"""Does the INT8 check catch a leak of 10 MiB an inference, and pass the same model without it?

python -m benchmarks.memory.int8_leak [--out FOLDER]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common.targets import say, target
from benchmarks.common.torch_jobs import jobs_here
from gpubench_ops.runner.measuring import measure
from gpubench_ops.suites.quantization.runs import QuantizedWorkload
from gpubench_ops.suites.quantization.suite import QuantizationFacts, QuantizationSettings


def main(out: Path) -> bool:
    leaky = QuantizedWorkload(model="leaky_tft:build", folder=Path(__file__).resolve().parent)
    settings = QuantizationSettings(
        workloads={"clean": QuantizedWorkload(), "leaky": leaky}, repeats=1, timeout_s=60
    )
    met = []
    for job in jobs_here("quantization", settings):
        started = time.perf_counter()
        result = measure(job, out)
        say(f"\n{job.model.name} on {job.gpu.name}: {result.status} in {time.perf_counter() - started:.0f} s")
        say(f"{result.detail or result.fingerprint.toolchain}")
        say(f"  idle process: {QuantizationFacts.of(result).context_mib} MiB")
        for one in result.measurements:
            value = one.reason if one.value is None else f"{one.value:,.2f} {one.unit}"
            say(f"  {one.test:17} {one.metric:18} {value} {' '.join(one.marks)}")
        growth = next(one for one in result.measurements if one.metric.endswith("growth_mib"))
        leaks = job.model.name == "leaky"
        right = growth.value is not None and ("over_budget" in growth.marks) == leaks
        met.append(target("the planted leak is caught" if leaks else "the clean model passes", right))
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="keep the results and logs here")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(parser.parse_args().out or Path(scratch)))
