"""Runs a llama.cpp suite's job on a folder of programs, real or fake."""

from gpubench_ops.host.gpus.device import GpuDevice, Identity, Unreadable
from gpubench_ops.records import Environment, Model, Place
from gpubench_ops.runner.measuring import measure
from gpubench_ops.runner.registry import all_suites
from tests import made

SMALL_GDN = {
    "prompts": (8, 16),
    "other_prompts": (8,),
    "generations": (4,),
    "depths": (0,),
    "sweep_prompt": 16,
    "sweep_ubatches": (8, 512),
    "kernel_prompt": 8,
    "samples": 2,
    "threads": 1,
}


def job_for(suite_name, bin_dir, model, *, backend="cpu", device=None, variables=None, **settings):
    suite = all_suites()[suite_name]
    chosen = suite.settings_type(**{"repeats": 1} | settings)
    place = Place(variables=variables or {})
    environment = Environment(name="here", backend=backend, device=device, bin_dir=str(bin_dir), place=place)
    (case,) = suite.plan(chosen, environment, [Model(name=model.stem, path=model)])
    return made.job(
        suite=suite_name,
        environment=environment,
        model=case.model,
        points=tuple(case.points),
        settings=chosen.model_dump(mode="json"),
        repeats=chosen.repeats,
        timeout_s=chosen.timeout_s,
    )


def run_suite(suite_name, bin_dir, model, folder, **options):
    return measure(job_for(suite_name, bin_dir, model, **options), folder)


def outcomes(result, metric):
    """Each point's value, or else its status, by test and ubatch."""
    found = {}
    for m in result.measurements:
        if m.metric == metric:
            key = (m.test, m.params["n_ubatch"]) if "n_ubatch" in m.params else m.test
            found[key] = m.status if m.value is None else m.value
    return found


class IdleGpu(GpuDevice):
    """A made-up card with no sensors, on which no job ever shows."""

    source = "made up"

    def __init__(self, name="Fake GPU", vendor="amd", address="0000:01:00.0", total=8192, used=0):
        self.identity = Identity(address, name, vendor)
        self._total, self._used = total, used

    def used_mib(self):
        return self._used

    def total_mib(self):
        return self._total

    def processes(self):
        return {}

    def power_w(self):
        raise Unreadable("no sensor")

    energy_j = temperature_c = clock_mhz = throttling = power_w

    def fingerprint(self):
        return {"gpu_name": self.identity.name, "driver": "1.0"}

    def selecting_variables(self):
        return {}


def set_gpus(monkeypatch, *devices):
    """Also hides the machine's real ones."""
    monkeypatch.setattr("gpubench_ops.host.gpus.SOURCES", [lambda: list(devices)])
