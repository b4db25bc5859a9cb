"""What llama-bench logs and load-time logs share: who ran what, when, and how it ended."""

import datetime as dt
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import JsonValue

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import read_text
from gpubench_ops.importers.file_names import moment_in_path, names_a_gpu, parse_file_name, storable
from gpubench_ops.importers.reading import DateSource, ImportedRun, ImportOptions
from gpubench_ops.llama.gguf.model_files import model_name
from gpubench_ops.llama.logs.devices import parse_banners, used_devices
from gpubench_ops.llama.logs.facts import parse_build
from gpubench_ops.llama.logs.failures import no_gpu_line
from gpubench_ops.records import (
    Environment,
    Fingerprint,
    Gpu,
    Job,
    Measurement,
    Model,
    Purpose,
    Result,
    Run,
    Status,
    content_id,
)
from gpubench_ops.records.facts import MODEL_BYTES
from gpubench_ops.records.history import latest_possible_night
from gpubench_ops.warehouse.guesses import BY_BACKEND
from gpubench_ops.warehouse.joining import UNKNOWN

_LOG_NAME = "imported.log"
READER = "reader"  # a fact that the imports of release 0.1.0 lack
READER_VERSION = 3  # raise it when a file's runs get other ids
_MODEL_PATH = re.compile(r"(?:tensors from |model '|loading model ')([^'\n]{1,500}?\.gguf)", re.IGNORECASE)
_CAMPAIGN_FILE = "run_metadata.txt"
_CAMPAIGN_FIELDS = {"kernel": "kernel", "image_digest": "image"}
_NO_DATE = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


@dataclass(frozen=True)
class LogRun:
    """One model's part of a log. Anything left out is looked for in the text and the file's name."""

    suite: str
    text: str
    status: Status
    detail: str | None = None
    exit_code: int | None = None
    measurements: Sequence[Measurement] = ()
    evidence: object = None  # what tells this run from any other, however its file was saved
    times: Sequence[dt.datetime] = ()
    model_file: str | None = None
    model_type: str | None = None
    model_bytes: int | None = None
    shares_file: bool = False  # with other models, so that the file's name cannot be this one's
    backend: str | None = None
    on_cpu: bool | None = None
    profiled: bool = False
    fingerprint: dict[str, str] = field(default_factory=dict)


def to_result(run: LogRun, path: Path, options: ImportOptions) -> ImportedRun:
    model, environment, by_backend, labels = _names(run, path, options)
    moment, date_from = _date(run, path, options)
    if moment.date() > latest_possible_night():  # it would make every other series look long ended
        raise InputError.at(path, None, f"its date, {moment:%Y-%m-%d}, is in the future")
    # Rows with their own times are unique. Rounded, undated ones can recur in any environment or night.
    place = None if run.times else (model, environment.label, labels, moment.date())
    evidence = run.evidence if run.measurements else (run.status, run.text.split())
    result_id = content_id(run.suite, evidence, place, options.names)
    status, detail, measurements = run.status, run.detail, tuple(run.measurements)
    if measurements and (fallback := _cpu_fallback(run, path, environment.name, options)):
        status, detail = Status.CPU_FALLBACK, fallback
        measurements = tuple(
            m.point.failed(status, f"{m.value:g} {m.unit} on the CPU", runs=[0]) for m in measurements
        )
    facts: dict[str, JsonValue] = {
        "imported_from": storable(path.absolute()),
        "date_from": date_from,
        READER: READER_VERSION,
        BY_BACKEND: by_backend,
    }
    facts |= {MODEL_BYTES: run.model_bytes} if run.model_bytes else {}
    result = Result(
        id=result_id,
        job=Job(
            id=result_id,
            suite=run.suite,
            purpose=Purpose.IMPORTED,
            night=moment.date(),
            host=options.host or options.default_host,
            gpu=Gpu(name=options.gpu or UNKNOWN),
            environment=environment,
            model=Model(name=model),
            part="+".join(label for label in labels if label not in environment.variant.split("+")),
        ),
        status=status,
        detail=detail,
        started_at=moment,
        finished_at=max(run.times, default=moment),
        fingerprint=_fingerprint(run, path),
        measurements=measurements,
        runs=(
            Run(
                label=storable(path.name),
                status=status,
                detail=detail,
                exit_code=run.exit_code,
                log=_LOG_NAME,
            ),
        ),
        facts=facts,
    )
    return ImportedRun(result, date_from, {_LOG_NAME: run.text})


def _names(run: LogRun, path: Path, options: ImportOptions) -> tuple[str, Environment, bool, tuple[str, ...]]:
    loaded = set(_MODEL_PATH.findall(run.text))
    model_file = run.model_file or (loaded.pop() if len(loaded) == 1 and not run.shares_file else None)
    stated = model_name(model_file) if model_file else None
    name = parse_file_name(path, stated)
    model = options.model or stated or (None if run.shares_file else name.model) or run.model_type
    devices = used_devices(run.text) or parse_banners(run.text)
    backend = run.backend or (devices[0].id.rstrip("0123456789") if devices else UNKNOWN)
    variant = name.variant if options.variant is None else options.variant
    if run.profiled:  # the profiler slows a run by a fifth
        variant = f"{variant}+profiled".lstrip("+")
    named = options.environment or name.environment
    return (
        model or UNKNOWN,
        Environment(name=named or backend.lower(), variant=variant),
        not named,
        name.labels,
    )


def _date(run: LogRun, path: Path, options: ImportOptions) -> tuple[dt.datetime, DateSource | None]:
    if run.times:
        return min(run.times).astimezone(dt.UTC), "contents"
    if moment := moment_in_path(path):
        return moment, "path"
    if options.date:
        return dt.datetime.combine(options.date, dt.time(), dt.UTC), "option"
    return _NO_DATE, None


def _cpu_fallback(run: LogRun, path: Path, environment: str, options: ImportOptions) -> str | None:
    configured = options.backends.get(environment)
    named = options.environment or parse_file_name(path).environment
    if configured == "cpu" or (named and "cpu" in named.lower()):
        return None
    fix = "if the CPU was meant, import it with --env cpu"
    if (line := no_gpu_line(run.text)) and not parse_banners(run.text):
        return f"{line}; {fix}"
    hint = named or next((name for name in (path.name, path.absolute().parent.name) if names_a_gpu(name)), "")
    if run.on_cpu and ((named and configured) or names_a_gpu(hint)):
        return f"it ran on the CPU, though {hint!r} suggests a GPU; {fix}"
    return None


def _fingerprint(run: LogRun, path: Path) -> Fingerprint:
    fields: dict[str, str] = {}
    campaign = path.with_name(_CAMPAIGN_FILE)
    if campaign.is_file():
        stated = dict(re.findall(r"^(\w+): *(\S.*)$", read_text(campaign), re.MULTILINE))
        fields = {ours: stated[key].strip() for key, ours in _CAMPAIGN_FIELDS.items() if key in stated}
    # The first banner is not always the device in use.
    devices = [device.name for device in used_devices(run.text) if device.name]
    if not devices and len(banners := parse_banners(run.text)) == 1:
        devices = [banners[0].name]
    if devices:
        fields["device"] = ", ".join(devices)
    if not run.shares_file and (build := parse_build(run.text)) and build.commit:
        fields["build"] = build.commit
    return Fingerprint.from_flat(fields | run.fingerprint)
