"""Collects the convolution shapes that models use, and replays some. `storing.py` gates and publishes them."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from gpubench_ops.errors import BadEnvironment
from gpubench_ops.home import home, write_atomically
from gpubench_ops.host import gpus
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.records import Environment, Job, Model, Status
from gpubench_ops.records.facts import Facts
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.forked import runs_torch
from gpubench_ops.runner.suite import Case, Needs, Suite, SuiteSettings
from gpubench_ops.suites.conv import replay
from gpubench_ops.suites.conv.configs import read_configs
from gpubench_ops.suites.conv.miopen import COMMANDS_FILE
from gpubench_ops.suites.conv.modes import Mode, mode_configs
from gpubench_ops.suites.conv.processes import run_models
from gpubench_ops.suites.conv.records import SHAPES, ConvCollection, ConvConfig
from gpubench_ops.suites.conv.selection import ReplaySettings

COLLECTED, PUBLISHED = SHAPES.at("collected"), SHAPES.at("published")
MAX_JOBS = 64
_COLLECTION_FILE = "conv.json"
_COLLECTING, _REPLAYING = Needs(torch=True, gpu=False), Needs(torch=True)


class ConvSettings(SuiteSettings):
    mode: Mode | None = None  # full, unless there are model_configs
    model_configs: tuple[Path, ...] = ()
    out: Path | None = None
    allow_shrink: bool = False
    miopen: bool = False
    gpus: tuple[str, ...] = ()  # all of AMD's, unless given
    jobs: int | None = Field(None, ge=1, le=MAX_JOBS)  # one per GPU, unless given
    replay: ReplaySettings | None = None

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

    @property
    def collects(self) -> bool:
        """Replaying logs needs no dataset, so one is made only if a key asks for it."""
        asked = self.mode or self.model_configs or self.out or self.miopen
        return bool(asked or not (self.replay and self.replay.from_log))

    def lists_to_replay(self) -> Sequence[Path]:
        """The same for every environment, so that any two can be compared. Empty until a dataset is published."""
        if self.replay and self.replay.from_log:
            return self.replay.from_log
        folders = [self.out] if self.out else sorted(home().glob(f"datasets/*/*/{self.dataset}"))
        return [path for folder in folders if (path := folder / COMMANDS_FILE).exists()]

    def configs(self) -> list[ConvConfig]:
        return read_configs(self.model_configs, mode_configs(self.chosen_mode) if self.chosen_mode else ())


class ConvFacts(Facts):
    left_out: int = 0  # convolutions that no dataset row can describe


class Conv(Suite[ConvSettings]):
    settings_type = ConvSettings
    needs = _REPLAYING
    metrics = (SHAPES, replay.CONV_US)
    headlines = {"shapes collected": COLLECTED, "shapes published": PUBLISHED}
    independent_points = True

    def plan(self, settings: ConvSettings, environment: Environment, models: Sequence[Model]) -> list[Case]:
        # A llama.cpp container seldom has torch, and a variant would only repeat its environment's shapes.
        is_listed = environment.label in settings.environments
        may_have_torch = runs_torch(environment, settings) or environment.place.kind == "host"
        suits = (
            may_have_torch
            and not environment.variant
            and (environment.backend == "hip" or not settings.miopen)
        )
        cases = []
        if settings.collects and (suits or is_listed):
            cases.append(Case(Model(name=settings.dataset), [COLLECTED]))
        if settings.replay and (may_have_torch or is_listed):
            cases.append(Case(replay.MODEL, replay.plan(settings.replay, settings.lists_to_replay())))
        return cases

    def needs_for(self, settings: ConvSettings, model: Model) -> Needs:
        return _REPLAYING if model == replay.MODEL else _COLLECTING

    def all_needs(self, settings: ConvSettings) -> Sequence[Needs]:
        return [_COLLECTING] * settings.collects + [_REPLAYING] * bool(settings.replay)

    def in_family(self, test: str, metric: str) -> bool:
        return metric == replay.CONV_US.name

    def python(self, environment: Environment) -> str:
        """Returns gpubench's own Python on the host, so that tracing needs no set-up."""
        own = environment.place.kind == "host" and not environment.python
        return sys.executable if own else super().python(environment)

    def more_gpus(self, settings: ConvSettings) -> Sequence[str]:
        return [gpu.identity.address for gpu in _chosen_gpus(settings)]

    def measure(self, job: Job, settings: ConvSettings, bench: Bench) -> None:
        if settings.replay and job.model == replay.MODEL:
            replay.measure(bench, self.python(job.environment), settings.replay, settings.lists_to_replay())
        else:
            self._collect(job, settings, bench)

    def _collect(self, job: Job, settings: ConvSettings, bench: Bench) -> None:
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
