"""Collects the convolution shapes that models use. `storing.py` then gates and publishes them."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from gpubench_ops.errors import BadEnvironment
from gpubench_ops.home import write_atomically
from gpubench_ops.host import gpus
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.records import Environment, Job, Metric, Model, Status
from gpubench_ops.records.facts import Facts
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.suite import Case, Needs, Suite, SuiteSettings
from gpubench_ops.suites.conv.configs import read_configs
from gpubench_ops.suites.conv.modes import Mode, mode_configs
from gpubench_ops.suites.conv.processes import run_models
from gpubench_ops.suites.conv.records import ConvCollection, ConvConfig

SHAPES = Metric(name="shapes", unit="shapes", better="higher", watched=False, repeats_exactly=True)
COLLECTED, PUBLISHED = SHAPES.at("collected"), SHAPES.at("published")
MAX_JOBS = 64
_COLLECTION_FILE = "conv.json"


class ConvSettings(SuiteSettings):
    mode: Mode | None = None  # full, unless there are model_configs
    model_configs: tuple[Path, ...] = ()
    out: Path | None = None
    allow_shrink: bool = False
    miopen: bool = False
    gpus: tuple[str, ...] = ()  # all of AMD's, unless given
    jobs: int | None = Field(None, ge=1, le=MAX_JOBS)  # one per GPU, unless given

    @model_validator(mode="after")
    def _gpus_need_miopen(self) -> Self:
        if self.gpus and not self.miopen:
            raise ValueError("`gpus` needs `miopen: true`; tracing uses no GPU")
        return self

    @property
    def dataset(self) -> str:
        parts = [self.chosen_mode, "own" if self.model_configs else None, "miopen" if self.miopen else None]
        return "-".join(filter(None, parts))

    @property
    def chosen_mode(self) -> Mode | None:
        return self.mode or (None if self.model_configs else "full")

    def configs(self) -> list[ConvConfig]:
        return read_configs(self.model_configs, mode_configs(self.chosen_mode) if self.chosen_mode else ())


class ConvFacts(Facts):
    left_out: int = 0  # convolutions that no dataset row can describe


class Conv(Suite[ConvSettings]):
    settings_type = ConvSettings
    needs = Needs(torch=True, gpu=False)
    metrics = (SHAPES,)

    def plan(self, settings: ConvSettings, environment: Environment, models: Sequence[Model]) -> list[Case]:
        # A llama.cpp container seldom has torch, and a variant would only repeat its environment's shapes.
        may_have_torch = environment.python or environment.place.kind == "host"
        suits = (
            may_have_torch
            and not environment.variant
            and (environment.backend == "hip" or not settings.miopen)
        )
        if suits or environment.label in settings.environments:
            return [Case(Model(name=settings.dataset), [COLLECTED])]
        return []

    def python(self, environment: Environment) -> str:
        """Returns gpubench's own Python on the host, so that tracing needs no set-up."""
        own = environment.place.kind == "host" and not environment.python
        return sys.executable if own else super().python(environment)

    def more_gpus(self, settings: ConvSettings) -> Sequence[str]:
        return [gpu.identity.address for gpu in _chosen_gpus(settings)]

    def measure(self, job: Job, settings: ConvSettings, bench: Bench) -> None:
        devices = _chosen_gpus(settings)
        jobs = settings.jobs or len(devices) or 1
        collection = run_models(bench, self.python(job.environment), settings.configs(), devices, jobs)
        write_atomically(bench.folder / _COLLECTION_FILE, collection.model_dump_json())
        bench.add_to_fingerprint(toolchain=f"torch {collection.torch}, torchvision {collection.torchvision}")
        bench.note(ConvFacts(left_out=collection.left_out))
        runs = range(len(bench.runs))
        if failed := [source for source in collection.sources if source.error]:
            status = next((run.status for run in bench.runs if run.status.is_failure), Status.NO_RESULT)
            share = f"{len(failed)} of {len(collection.configs)} configurations failed"
            bench.record(COLLECTED.failed(status, f"{share}; {failed[0].name}: {failed[0].error}", runs=runs))
        else:
            bench.record(COLLECTED.measured([[len(collection.shapes)]], runs=runs))


def collection_in(result_folder: Path) -> ConvCollection | None:
    path = result_folder / _COLLECTION_FILE
    return ConvCollection.model_validate_json(path.read_bytes()) if path.exists() else None


def _chosen_gpus(settings: ConvSettings) -> list[GpuDevice]:
    """Returns the AMD GPUs that the settings name, by PCI address or by position in the order of addresses."""
    if not settings.miopen:
        return []
    present = {gpu.identity.address: gpu for gpu in gpus.find_gpus() if gpu.identity.vendor == "amd"}
    if not present:
        raise BadEnvironment("MIOpen needs an AMD GPU, and there is none; tracing needs no GPU")
    addresses = sorted(present)
    chosen = {}
    for name in settings.gpus or addresses:
        for position, address in enumerate(addresses):
            if name.lower() in (str(position), address, address.removeprefix("0000:")):
                chosen[address] = present[address]
                break
        else:
            raise BadEnvironment(f"GPU {name} is not there; found: {', '.join(addresses)}")
    return list(chosen.values())


SUITE = Conv()
