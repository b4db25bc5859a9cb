"""Has llama.cpp allocate a known amount in each environment, and checks that telemetry sees it."""

import logging
from collections.abc import Iterator
from pathlib import Path

from gpubench_ops.config import Config
from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model
from gpubench_ops.llama.memory.layout import layout_if_known
from gpubench_ops.llama.memory.prediction import predict
from gpubench_ops.llama.memory.sizes import CONTEXT_STEP, RunShape
from gpubench_ops.night.cases import Catalogue, Selection, with_revisions
from gpubench_ops.night.doctor.check import Check, fine, problem, warning
from gpubench_ops.records import Model, Purpose, Result, Status, utc_now
from gpubench_ops.runner.measuring import measure
from gpubench_ops.runner.registry import all_suites

log = logging.getLogger(__name__)

_SUITE = "llama_memory"
_ADDED_MIB = 256
_UBATCH = 32  # keeps the compute buffer, which also grows with the context, small beside the cache
_LEAST, _MOST = 0.9, 1.5  # of the added cache
_SEND = "send us `gpubench doctor --self-test --bundle FILE.tar.gz`; until then, distrust its memory figures"


def self_test(config: Config, host: str, folder: Path) -> Iterator[Check]:
    """Runs a generated model at two contexts whose KV caches differ by a known size. The results go to `folder`."""
    write_gdn_model("tiny", model := folder / "self-test.gguf")
    layout = layout_if_known(str(model))
    assert layout
    step_mib = predict(layout, RunShape(CONTEXT_STEP, _UBATCH)).kv_mib
    steps = round(_ADDED_MIB / step_mib)
    axes = {"contexts": (CONTEXT_STEP, CONTEXT_STEP * (1 + steps)), "sweep_ubatches": (), "kv_types": ()}
    settings = all_suites()[_SUITE].settings_type.model_validate({**axes, "ubatch": _UBATCH})
    config = config.replace(suites={_SUITE: settings}, presets={})
    selection = Selection(model_files=[Model(name=model.stem, path=model)])
    catalogue = Catalogue(config, host, config.night_of(utc_now()), Purpose.MANUAL, selection)
    for job in with_revisions([candidate.job for candidate in catalogue.candidates()], None):
        log.info("Self-test in %s", job.environment.label)
        yield _judge(measure(job, folder), steps * step_mib)


def _judge(result: Result, added_mib: float) -> Check:
    subject = f"self-test in {result.job.environment.label}"
    if result.status is not Status.OK:
        return problem(subject, f"{result.status.value}: {result.detail}", "mend what the other checks find")
    small, large = result.measurements[:2]
    if small.value is None or large.value is None:
        return warning(subject, f"its memory is unknown: {small.reason or large.reason}", _SEND)
    source = result.runs[large.runs[0]].telemetry.vram_source or "host memory"
    finding = (
        f"llama.cpp took {added_mib:,.0f} MiB more, and {large.value - small.value:,.0f} were seen ({source})"
    )
    is_seen = _LEAST <= (large.value - small.value) / added_mib <= _MOST
    return fine(subject, finding) if is_seen else problem(subject, finding, _SEND)
