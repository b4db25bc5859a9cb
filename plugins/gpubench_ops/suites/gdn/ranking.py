"""Ranks the settings that one model ran under in one environment, and gives the winner's command line."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import select

from gpubench_ops.analysis.noise import Noise, night_noise
from gpubench_ops.analysis.ranking import standings
from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.records import PEAK_VRAM_MIB, TOKENS_PER_S, Job, Point, Scalar
from gpubench_ops.records.change import Observation, observations_of
from gpubench_ops.records.measurement import params_label
from gpubench_ops.reports.markdown import code_block, number, table, text
from gpubench_ops.runner.bench import memory_metric
from gpubench_ops.runner.llama_runs import PresetFacts
from gpubench_ops.suites.gdn.suite import GdnSettings
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.loading import series_key
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import StoredResult
from gpubench_ops.warehouse.tables.results import Series


class _Entrant(NamedTuple):
    stored: StoredResult
    point: Point
    seen: Observation

    @property
    def settings(self) -> str:
        return params_label(self.stored.result.job.flags) or "the defaults"

    @property
    def peak_mib(self) -> str:
        result = self.stored.result
        runs = (result.runs[index] for m in result.measurements if m.point == self.point for index in m.runs)
        peaks = [getattr(run.telemetry, memory_metric(result.job.environment).name) for run in runs]
        return number(max(filter(None, peaks))) if any(peaks) else "unknown"


def usual_ubatch(job: Job) -> int:
    """Returns the ubatch of a job's tests outside its sweep."""
    return int(job.flags.get("n_ubatch", GdnSettings.model_validate(job.settings).ubatch))


def own_cache(job: Job, point: Point) -> Scalar | None:
    """Returns the type of a point's cache, if it is not that of the job's other points."""
    return None if "type_k" in job.flags else point.params.get("type_k")


def rankings(results: Sequence[StoredResult], warehouse: Warehouse | None) -> Iterator[str]:
    """Yields a section for each model and environment that ran under several settings."""
    # By test, then by settings. A retry's value replaces the first attempt's failure.
    contests: dict[tuple[str, str], dict[str, dict[str, _Entrant]]] = defaultdict(lambda: defaultdict(dict))
    for stored in results:
        job = stored.result.job
        for point, seen in observations_of(stored.result, stored.quarantined).items():
            is_speed = point.metric == TOKENS_PER_S.name and not own_cache(job, point)
            if is_speed and point.params["n_ubatch"] == usual_ubatch(job):
                entrant = _Entrant(stored, point, seen)
                contests[job.model.name, job.environment.label][point.test][entrant.settings] = entrant
    for (model, environment), tests in contests.items():
        contested = [test for test, entrants in tests.items() if len(entrants) > 1]
        if contested:
            yield f"### The fastest settings for {text(model)} in {text(environment)}"
        for test in _longest_of_each_kind(contested):
            yield from _ranking(test, list(tests[test].values()), warehouse)


def _longest_of_each_kind(tests: Sequence[str]) -> list[str]:
    """Returns the longest prompt and the longest generation at each depth."""
    sized = sorted((bench_test_sizes(test), test) for test in tests)
    longest = {(depth, bool(generated)): test for (_, generated, depth), test in sized}
    return [longest[kind] for kind in sorted(longest)]


def _noise(entrant: _Entrant, warehouse: Warehouse | None) -> Noise:
    """Each setting ran in a job of its own, minutes apart, so the noise between nights applies."""
    history: Sequence[Observation] = []
    if warehouse:
        with warehouse.reading() as session:
            key = series_key(entrant.stored.result.job, entrant.point)
            if history_id := session.scalar(select(HISTORY_ID).where(Series.key == key)):
                history = observe_histories(session, [history_id])[history_id]
    return night_noise(history, TOKENS_PER_S)


def _ranking(test: str, entrants: Sequence[_Entrant], warehouse: Warehouse | None) -> Iterator[str]:
    valued = sorted((one for one in entrants if one.seen.value), key=lambda one: -(one.seen.value or 0))
    ranks = standings([(one.seen, _noise(one, warehouse)) for one in valued], TOKENS_PER_S) if valued else []
    rows = [
        [
            one.settings,
            number(one.seen.value or 0),
            rank + (f", {gap:+.1f}%" if gap is not None else ""),
            one.peak_mib,
        ]
        for one, (rank, gap) in zip(valued, ranks, strict=True)
    ]
    rows += [
        [one.settings, "-", one.seen.failure or "no value", "-"] for one in entrants if not one.seen.value
    ]
    on_gpu = memory_metric(entrants[0].stored.result.job.environment) == PEAK_VRAM_MIB
    yield f"**{'Generation' if bench_test_sizes(test)[1] else 'Prompts'}: {test}**"
    yield table(["settings", "tokens/s", "rank", f"peak {'VRAM' if on_gpu else 'host memory'}, MiB"], rows)
    if valued and (arguments := PresetFacts.of(valued[0].stored.result).server_arguments):
        yield code_block(shlex.join(["llama-server", *arguments]))
