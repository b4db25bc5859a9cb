"""A Job in, a Result out. `python -m gpubench_ops.runner.measuring JOB.json FOLDER` needs nothing else."""

import argparse
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.home import state_folder
from gpubench_ops.host.gpus import find_gpus, select_gpu
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.host.supervisor import cancelled, supervise
from gpubench_ops.llama import kept
from gpubench_ops.llama.build.cache import Build
from gpubench_ops.llama.build.projects import builder_for
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.gguf.model_files import content_hash, shards
from gpubench_ops.llama.identity import build_name, remember_commit
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.records import Job, Purpose, Result, Status
from gpubench_ops.records.facts import MODEL_BYTES
from gpubench_ops.runner.attempt import Attempt, attempt
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.job_gpu import device_of
from gpubench_ops.runner.registry import all_suites, runs_a_build
from gpubench_ops.runner.survey import survey
from gpubench_ops.runner.warmth import warming


def measure(
    job: Job,
    results: Path,
    *,
    ready: Callable[[GpuDevice | None], None] = lambda gpu: None,
    check_in: Callable[[], None] = lambda: None,
) -> Result:
    """Runs a job, and writes `results/<id>/result.json` and its logs however it ends.

    `ready` is called once the locks are held, and `check_in` often. Both may raise JobFailed to end the job.
    """
    with attempt(job, results) as this, prepared(job, this, ready, check_in) as bench, warming(bench):
        suite = all_suites()[job.suite]
        suite.measure(bench.job, suite.settings_type.model_validate(job.settings), bench)
    return this.result


@contextmanager
def prepared(
    job: Job, this: Attempt, ready: Callable[[GpuDevice | None], None], check_in: Callable[[], None]
) -> Iterator[Bench]:
    """Gets a job's build, locks and fingerprint, and yields what its suite measures with."""
    suite = all_suites().get(job.suite)
    if suite is None or suite.version != job.suite_version:
        raise InputError(f"this installation has no version {job.suite_version} of a suite {job.suite!r}")
    settings = suite.settings_type.model_validate(job.settings)
    environment, needs = job.environment, suite.needs_for(settings, job.model)
    gpu = device_of(job.gpu, environment.backend) if needs.gpu else None
    more_gpus = [found for address in suite.more_gpus(settings) if (found := select_gpu(address))]
    if runs_a_build(job) and job.source_error:
        raise JobFailed(Status.BUILD_FAILED, job.source_error)
    if needs.model:
        read_metadata(str(job.model.path))  # names a file that is missing or cut short
    build = _build(job, this, check_in) if runs_a_build(job) and job.revision else None
    # Without a GPU to key the lock on, only having the whole host keeps other jobs away.
    whole_host = needs.whole_host or gpu is None
    with (
        supervise(
            environment.place, gpu, whole_host=whole_host, more_gpus=more_gpus, check_in=check_in
        ) as supervisor,
        tempfile.TemporaryDirectory(dir=state_folder("scratch"), ignore_cleanup_errors=True) as scratch,
    ):
        ready(gpu)
        this.start_clock()
        bench = this.bench = Bench(job, supervisor, this.folder, Path(scratch))
        bench.fingerprint = this.fingerprint
        bench.check_in()
        bench.add_to_fingerprint(**survey(supervisor, environment))
        if needs.model:
            model_hash = content_hash(str(job.model.path), state_folder("cache", "models"))
            bench.add_to_fingerprint(model_hash=model_hash)
            bench.facts[MODEL_BYTES] = sum(file.stat().st_size for file in shards(str(job.model.path)))
        if needs.programs:
            _find_llama(bench, needs.programs, build)
        elif build:
            bench.project_folder = build.bin_dir
        if build:
            bench.add_to_fingerprint(
                build=build.commit, build_options=build.options, toolchain=build.toolchain
            )
        yield bench
        if needs.programs and not (build or job.kept):
            _remember_llama(bench)


def _build(job: Job, this: Attempt, check_in: Callable[[], None]) -> Build:
    assert job.revision
    builder = builder_for(job.environment, job.revision, this.folder, check_in=check_in)
    this.other_runs = builder.runs
    return builder.ensure()


def _find_llama(bench: Bench, programs: Sequence[str], build: Build | None) -> None:
    fingerprint, supervisor = bench.fingerprint, bench.supervisor
    gpus = [gpu.identity for gpu in (supervisor.gpu, *find_gpus()) if gpu]
    circumstances = [fingerprint.image, fingerprint.driver, gpus]
    built = build.bin_dir if build else None
    bench.llama = LlamaInstall(
        supervisor, bench.job.environment, built, circumstances=circumstances, programs=programs
    )
    if bench.job.kept and not build:
        bench.llama = kept.ready_copy(supervisor, bench.llama, bench.job.kept)
        bench.add_to_fingerprint(build=bench.llama.commit() or bench.job.kept)
    elif not build:
        bench.add_to_fingerprint(build=build_name(bench.llama))
    bench.mounts += bench.llama.mounts
    bench.add_to_fingerprint(libraries=bench.llama.libraries(programs))


def _remember_llama(bench: Bench) -> None:
    if build := bench.fingerprint.build:
        remember_commit(bench.llama, build)  # llama-bench tells it only in its results
        if bench.job.purpose is Purpose.NIGHTLY:
            kept.keep(bench.supervisor, bench.llama, build)


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gpubench_ops.runner.measuring")
    parser.add_argument("job", type=Path, metavar="JOB.json")
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="gets a folder with the result and its logs"
    )
    arguments = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: cancelled.set())
    try:
        result = measure(Job.model_validate_json(arguments.job.read_bytes()), arguments.folder.absolute())
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    except ValidationError as error:
        first = error.errors()[0]
        parser.error(f"{arguments.job} is no job: {'.'.join(map(str, first['loc']))} {first['msg']}")
    print(result.model_dump_json())
    return int(result.status.is_failure)


if __name__ == "__main__":
    sys.exit(_main())
