"""What a command line puts in place of the config's settings. Each part must reach some job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpubench_ops.config.presets import Preset
from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.model_files import names_of
from gpubench_ops.records import Job
from gpubench_ops.runner.registry import all_suites, needs_of


@dataclass(frozen=True)
class Overrides:
    flags: Preset | None = None
    presets: Mapping[str, Preset] = field(default_factory=dict)
    sizes: Sequence[str] = ()  # see `Suite.with_sizes`
    repeats: int | None = None

    def refuse_unused(self, jobs: Sequence[Job]) -> None:
        suites = {job.suite for job in jobs}
        these = ", ".join(sorted(suites))
        llama = [job for job in jobs if all_suites()[job.suite].needs.programs]
        if self.flags and not llama:
            raise InputError(f"--flag is for llama.cpp, which is not run by {these}")
        for flags in self.flags.combinations() if self.flags else ():
            for name in (name for name in flags if not any(name in job.flags for job in llama)):
                raise InputError(f"--flag: {name} is not used by {these}")
        for name, preset in self.presets.items():
            if not any(preset.applies_to(job.suite, job.environment, names_of(job.model)) for job in llama):
                raise InputError(f"--preset: {name} applies to none of the chosen jobs of {these}")
        sized = [name for name, suite in all_suites().items() if suite.takes_sizes]
        if self.sizes and suites.isdisjoint(sized):
            raise InputError(f"--{self.sizes[0]} is for the suite {' or '.join(sized)}, and not for {these}")
        if self.repeats is not None and all(map(_runs_once, jobs)):
            raise InputError(f"--repeats is not used by {these}")


def _runs_once(job: Job) -> bool:
    """A second process would give the same output, or collect the same shapes."""
    return all_suites()[job.suite].runs_once or not needs_of(job).gpu
