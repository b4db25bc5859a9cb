"""The keys of gpubench.yaml."""

import difflib
import re
import shlex
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator, model_validator
from pydantic_core import PydanticKnownError

from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.config.presets import Preset, within_the_limit
from gpubench_ops.config.validation import suggestion
from gpubench_ops.errors import InputError
from gpubench_ops.host.launchers import KINDS
from gpubench_ops.llama.backends import KNOWN_BACKENDS
from gpubench_ops.llama.build.git_mirror import pull_request_ref
from gpubench_ops.records import NO_GPU, Backend, Environment, Gpu, Place, Recipe, Record, Source
from gpubench_ops.records.environment import Origin
from gpubench_ops.records.job import IDLE_MIB
from gpubench_ops.runner.registry import all_suites, programs_of

UPSTREAM = "https://github.com/ggml-org/llama.cpp"
LOCAL = "local"  # the environment that is the machine itself


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,62}", name, re.ASCII):
        raise ValueError("a name is letters, digits, '.', '_' and '-', 63 at most")
    return name


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("not the name of an environment variable")
    return name


def _one_or_more(names: object) -> object:
    return (names,) if isinstance(names, str) else () if names is None else names


def _backend_name(name: str) -> str:
    """Any backend of ggml's will do, unless it looks like a known one misspelt."""
    near = difflib.get_close_matches(name.lower(), KNOWN_BACKENDS, n=1, cutoff=0.76)
    if meant := {"rocm": "hip", "nvidia": "cuda"}.get(name.lower(), near[0] if near else None):
        if meant != name:
            raise ValueError(f"there is no backend {name!r}; did you mean {meant!r}?")
    elif not re.fullmatch(r"[a-z][a-z0-9]{1,30}", name):
        raise ValueError(
            f"should be {', '.join(KNOWN_BACKENDS)} or another of ggml's backends, in lower case"
        )
    return name


Name = Annotated[str, AfterValidator(_plain_name)]
Variables = dict[Annotated[str, AfterValidator(_variable_name)], str]
Words = Annotated[tuple[str, ...], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)]
ShellCommand = Annotated[
    tuple[str, ...], BeforeValidator(lambda v: ("sh", "-c", v) if isinstance(v, str) else v)
]


class SourceConfig(Origin):
    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.git, self.path, self.archive)) != 1:
            raise ValueError("give exactly one of git, path and archive")
        return self

    @field_validator("ref")
    @classmethod
    def _pull_request(cls, ref: str) -> str:
        if not re.fullmatch(r"[\w#][^\s:~^?*\[\\]*", ref):
            raise ValueError("not a branch, tag, commit or pr/NUMBER")
        return pull_request_ref(ref)


class PlaceConfig(Record):
    kind: str = "host"
    container: str | None = None
    image: str | None = None
    options: Words = ()
    prefix: Words = ()
    variables: Variables = {}

    @field_validator("kind")
    @classmethod
    def _known_kind(cls, kind: str) -> str:
        if kind not in KINDS:
            raise PydanticKnownError("literal_error", {"expected": "one of " + ", ".join(map(repr, KINDS))})
        return kind

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        needs = KINDS[self.kind].needs
        given = [key for key in ("container", "image", "prefix") if getattr(self, key)]
        if stray := [key for key in given if key not in needs]:
            raise ValueError(f"kind {self.kind} takes no {stray[0]}; set `kind`")
        if needs and len(given) != 1:
            raise ValueError(f"kind {self.kind} needs {' or '.join(needs)}")
        return self

    def place(self, variables: Mapping[str, str] | None = None, shown: Sequence[str] = ()) -> Place:
        fields = {name: getattr(self, name) for name in PlaceConfig.model_fields}
        return Place(**fields | {"variables": {**self.variables, **(variables or {})}, "shown": shown})


class VariantConfig(Record):
    variables: Variables = {}
    cmake: dict[str, str] = {}


class EnvironmentConfig(PlaceConfig):
    backend: Annotated[Backend, AfterValidator(_backend_name)] = "cpu"
    gpu: Annotated[tuple[str, ...], BeforeValidator(_one_or_more)] = ()
    device: str | None = None
    bin_dir: str | None = None
    source: str | None = None
    build: bool | None = None
    cmake: dict[str, str] = {}
    build_in: PlaceConfig | None = None
    build_jobs: int | None = Field(None, ge=1)
    python: str | None = None
    refresh: ShellCommand = ()
    baseline: str | None = None
    variants: dict[Name, VariantConfig] = {}

    @property
    def builds(self) -> bool:
        """Whether nights run a llama.cpp that gpubench builds. If not, a source still serves for old commits."""
        return self.build if self.build is not None else self.source is not None and self.bin_dir is None

    @model_validator(mode="after")
    def _builds_need_a_source(self) -> Self:
        for key in ("build", "cmake", "build_in"):
            if getattr(self, key) and not self.source:
                raise ValueError(f"`{key}` needs a `source` to build from")
        return self


class GpuConfig(Record):
    device: str | None = None
    idle_mib: float = Field(IDLE_MIB, gt=0)

    def named(self, name: str) -> Gpu:
        return Gpu(name=name, **dict(self), allows_a_desktop="idle_mib" not in self.model_fields_set)


class HostConfig(Record):
    gpus: dict[Name, GpuConfig] = {}
    models: tuple[Path, ...] = ()
    environments: dict[Name, EnvironmentConfig] = Field(min_length=1)
    queue: str | None = None
    window_hours: float = Field(8, gt=0, le=24)
    idle_wait_minutes: float = Field(15, ge=0)
    before: ShellCommand = ()
    after: ShellCommand = ()

    def gpu_of(self, environment: str) -> Gpu:
        settings = self.environments[environment]
        if settings.backend == "cpu":
            return Gpu(name=NO_GPU)
        # In the host's order, so that two environments on the same GPUs have one group.
        names = [name for name in self.gpus if name in settings.gpu] or [next(iter(self.gpus))]
        return Gpu.group([self.gpus[name].named(name) for name in names])


class RetentionConfig(Record):
    logs_days: int = Field(90, ge=1)
    traces_days: int = Field(30, ge=1)
    builds_days: int = Field(30, ge=1)


class SiteConfig(Record):
    title: str | None = None
    introduction: str = ""
    hosts: dict[str, str] = {}  # public names, also for hosts that only imports know
    parameters: tuple[str, ...] = ()  # those whose text may be published, besides llama.cpp's own settings


class Config(Record):
    hosts: dict[Name, HostConfig] = Field(min_length=1)
    sources: dict[Name, SourceConfig] = {}
    suites: dict[str, Any] = {}  # each suite's own settings
    presets: Annotated[dict[Name, Preset], AfterValidator(within_the_limit)] = {}
    show_variables: tuple[str, ...] = ()
    warehouse: SecretStr | None = None
    schedule: str = "0 1 * * *"
    timezone: str = "UTC"
    alerts: AlertSettings = AlertSettings()
    retention: RetentionConfig = RetentionConfig()
    site: SiteConfig = SiteConfig()

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            if spelt := next((zone for zone in available_timezones() if zone.lower() == name.lower()), None):
                return spelt
            raise ValueError("not a time zone, such as UTC or Europe/Rome") from None
        return name

    @field_validator("schedule")
    @classmethod
    def _cron(cls, schedule: str) -> str:
        from croniter import croniter  # Airflow's own parser; a config with no schedule does not need it

        if not croniter.is_valid(schedule):
            raise ValueError('not a cron expression, such as "0 1 * * *"')
        return schedule

    @property
    def warehouse_url(self) -> str | None:
        return self.warehouse.get_secret_value() if self.warehouse else None

    def night_of(self, moment: datetime) -> date:
        return moment.astimezone(ZoneInfo(self.timezone)).date()

    def environments(self, host: str) -> list[Environment]:
        """Returns a host's environments, each followed by its variants."""
        return [
            self._environment(host, name, settings, variant, changes)
            for name, settings in self.hosts[host].environments.items()
            for variant, changes in {"": VariantConfig(), **settings.variants}.items()
        ]

    def _environment(
        self, host: str, name: str, settings: EnvironmentConfig, variant: str, changes: VariantConfig
    ) -> Environment:
        recipe = None
        if settings.source:
            recipe = Recipe(
                source=Source(**dict(self.sources[settings.source])),
                cmake=settings.cmake | changes.cmake,
                build_in=settings.build_in.place(shown=self.show_variables) if settings.build_in else None,
                jobs=settings.build_jobs,
            )
        environment = Environment(
            name=name,
            variant=variant,
            place=settings.place(changes.variables, self.show_variables),
            backend=settings.backend,
            device=settings.device,
            bin_dir=settings.bin_dir,
            build=settings.builds,
            recipe=recipe,
            python=settings.python,
            refresh=settings.refresh,
        )
        running = (suite for suite, chosen in self.suites.items() if chosen.runs_in(host, environment))
        return environment.replace(programs=programs_of(running))

    def with_suites(self, names: Sequence[str]) -> "Config":
        """Returns the config with these suites too. One that it lacks has its default settings."""
        for name in (name for name in names if name not in all_suites()):
            raise InputError(f"there is no suite {name!r}; {suggestion(name, all_suites())}")
        lacking = {name: all_suites()[name].settings_type() for name in names if name not in self.suites}
        return self.replace(suites=self.suites | lacking) if lacking else self
