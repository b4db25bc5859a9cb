"""Has llama.cpp allocate a known amount in each environment, and checks that telemetry sees it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.config import Config
from gpubench_ops.doctor.check import Check, fine, problem, warning
from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model
from gpubench_ops.llama.memory.layout import layout_if_known
from gpubench_ops.llama.memory.prediction import predict
from gpubench_ops.llama.memory.sweep import SUITE_NAME, SweepFacts
from gpubench_ops.llama.memory_sizes import CONTEXT_STEP, RunShape
from gpubench_ops.night.cases import CaseSelection, Catalogue, with_revisions
from gpubench_ops.records import Model, Purpose, Result, Status, utc_now
from gpubench_ops.runner.job_gpu import device_of
from gpubench_ops.runner.measuring import measure
from gpubench_ops.runner.registry import all_suites

log = logging.getLogger(__name__)

_ADDED_MIB = 256
_UBATCH = 32  # keeps the compute buffer, which also grows with the context, small beside the cache
_TOLERATED_MIB = 8  # drivers round each buffer up to their pages
# Shares of what was taken; beyond these it is no driver's scratch memory, but a wrong reading.
_LEAST, _MOST = (0.9, 1.5)
_SEND = "send us `gpubench doctor --self-test --bundle FILE.tar.gz`; until then, distrust its memory figures"


def self_test(config: Config, host: str, folder: Path) -> Iterator[Check]:
    """Runs a generated model at two contexts whose KV caches differ by a known size. The results go to `folder`."""
    write_gdn_model("tiny", model := folder / "self-test.gguf")
    layout = layout_if_known(str(model))
    assert layout
    step_mib = predict(layout, RunShape(CONTEXT_STEP, _UBATCH)).kv_mib
    steps = round(_ADDED_MIB / step_mib)
    axes = {"contexts": (CONTEXT_STEP, CONTEXT_STEP * (1 + steps)), "sweep_ubatches": (), "kv_types": ()}
    settings = all_suites()[SUITE_NAME].settings_type.model_validate({**axes, "ubatch": _UBATCH})
    config = config.replace(suites={SUITE_NAME: settings}, presets={})
    selection = CaseSelection(model_files=[Model(name=model.stem, path=model)])
    catalogue = Catalogue(config, host, config.night_of(utc_now()), Purpose.MANUAL, selection)
    for job in with_revisions([candidate.job for candidate in catalogue.candidates()], None):
        log.info("Self-test in %s", job.environment.label)
        result = measure(job, folder)
        gpu = device_of(job.gpu, job.environment.backend) if result.status is Status.OK else None
        yield _judge(result, steps * step_mib, sees_host=gpu is None or gpu.shares_host_memory)


def _judge(result: Result, cache_mib: float, *, sees_host: bool) -> Check:
    subject = f"self-test in {result.job.environment.label}"
    if result.status is not Status.OK:
        return problem(subject, f"{result.status.value}: {result.detail}", "fix what the other checks find")
    small, large = result.measurements[:2]
    if small.value is None or large.value is None:
        return warning(subject, f"its memory is unknown: {small.reason or large.reason}", _SEND)
    source = result.runs[large.runs[0]].telemetry.vram_source or "host memory"
    before, after = SweepFacts.of(result).buffers[:2]
    on_gpu, on_host = (
        float(after.get(name, 0)) - float(before.get(name, 0)) for name in ("compute_mib", "host_compute_mib")
    )
    growth = Growth(cache_mib, on_gpu, on_host if sees_host else 0)
    return growth.check(subject, large.value - small.value, source)


@dataclass(frozen=True)
class Growth:
    """What the longer context takes: its cache, and the larger compute buffers that llama.cpp logs."""

    cache_mib: float
    gpu_compute_mib: float
    host_compute_mib: float  # of which only the pages that are touched count

    def check(self, subject: str, seen_mib: float, source: str) -> Check:
        least = self.cache_mib + self.gpu_compute_mib
        most = least + self.host_compute_mib
        parts = [
            f"{self.cache_mib:,.0f} MiB more for its cache",
            *[f"{self.gpu_compute_mib:,.0f} for its compute buffer"] * (self.gpu_compute_mib >= 1),
            *[f"up to {self.host_compute_mib:,.0f} for its compute buffer in host memory"]
            * (self.host_compute_mib >= 1),
        ]
        finding = f"llama.cpp took {' and '.join(parts)}, and {seen_mib:,.0f} were seen ({source})"
        gap = max(least - seen_mib, seen_mib - most)
        if gap <= _TOLERATED_MIB:
            return fine(subject, finding)
        finding += f"; {gap:,.0f} MiB are {'missing' if seen_mib < least else 'not explained'}"
        is_near = _LEAST * least <= seen_mib <= _MOST * most
        return (warning if is_near else problem)(subject, finding, _SEND)
