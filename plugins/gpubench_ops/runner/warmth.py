"""Gives a warm-up to any job whose tests have not run lately on its programs and machine.

A first process compiles shaders, which adds to its load time, its memory and its GPU times.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpubench_ops.home import state_folder
from gpubench_ops.llama.build.built_programs import built_id
from gpubench_ops.records import content_id
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.registry import needs_of, runs_a_build

# A driver's shader cache drops what is not used. This outlasts a night that is missed.
_WARM_S = 3 * 24 * 3600


def _circumstances(bench: Bench) -> str:
    job, fields = bench.job, bench.fingerprint.flat()
    if programs := needs_of(job).programs:
        own = job.revision and built_id(job.environment, job.revision.commit, programs)
        # An installed llama.cpp can be replaced under its old name.
        fields["build"] = own or content_id(fields.get("build"), bench.llama.linkage)
    return content_id(job.case, fields)


def _is_recent(mark: Path) -> bool:
    with suppress(FileNotFoundError):
        return abs(time.time() - mark.stat().st_mtime) < _WARM_S
    return False


@contextmanager
def warming(bench: Bench) -> Iterator[None]:
    """Sets `bench.is_cold`, and its job's `warm_up` with it. Afterwards it notes the tests that ran to their end."""
    if not runs_a_build(bench.job):
        yield
        return
    folder = state_folder("cache", "warm")
    circumstances = _circumstances(bench)
    marks = {point.label: folder / content_id(circumstances, point.label) for point in bench.job.points}
    bench.is_cold = not all(_is_recent(marks[point.label]) for point in bench.job.points if point.watched)
    bench.job = bench.job.replace(warm_up=bench.job.warm_up or bench.is_cold)
    yield
    for mark in folder.iterdir() if bench.is_cold else ():
        if not _is_recent(mark):
            mark.unlink(missing_ok=True)
    for label in marks.keys() & {one.point.label for one in bench.measurements if not one.is_failure}:
        marks[label].touch()
