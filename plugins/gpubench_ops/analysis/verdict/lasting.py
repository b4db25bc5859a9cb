"""Tells a small step, which the builds after it share, from one build that differs for no reason."""

from collections.abc import Iterator

from gpubench_ops.analysis.scatter import LARGEST, Level
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.moves import PATIENCE, Code, Doubt, level_of
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import Trial

# All are tuned, on benchmarks/simulated_lab.py.
BELIEVED = 6  # the log odds of a step against scatter
_DOUBTFUL = (-1, 2)  # and those from which more builds are run: until a series has shown scatter, and after
_MOST_PROBES, _PROBE_PAIRS = 16, 6  # builds, and pairs of each


def is_believed(code: Code, index: int, trial: Trial) -> bool:
    """Tells whether a proven difference is a step, and notes a doubt if more builds could tell."""
    timeline = code.timeline
    commits = timeline.evidence.ranges.get((trial.old, trial.new))
    is_an_upgrade = commits == () and timeline.builds.count(trial.old) > 1  # no other builds will come
    if abs(trial.size) > LARGEST or trial.metric.repeats_exactly or is_an_upgrade:
        return True
    nightly = timeline.builds[code.positions[trial.old] + 1 : index + 1]
    builds = [
        *([commit.build for commit in commits] if commits else nightly),
        *_alike_after(timeline, index, trial),
    ]
    trials = {b: timeline.trials.of(trial.old, b, trial.machine) for b in builds if b and b != trial.old}
    levels = {build: level for build, own in trials.items() if (level := level_of(own))}
    if trial.new not in levels:
        return False
    measured, scatter = [trial.old, *levels], code.scatter(index, without=trial.old)
    odds, first = scatter.step_odds([Level(0), *levels.values()], measured.index(trial.new), trial.direction)
    is_followed = code.doubt and code.doubt.index >= index - PATIENCE
    if _DOUBTFUL[bool(code.scatter(index).spread)] < odds < BELIEVED and not is_followed:
        probe = _probe(trials, measured[first]) if trial.machine == timeline.machine_now else None
        code.doubt = Doubt(index, trial, Request("list", trial.old, trial.new) if commits is None else probe)
    return odds >= BELIEVED


def _probe(trials: dict[str, Trial], first: str) -> Request | None:
    """Asks for the least known of the builds around the step's likeliest first one, and mostly of those after it."""
    builds = list(trials)
    middle = builds.index(first) + _MOST_PROBES / 4
    near = [trials[build] for build in sorted(builds, key=lambda build: abs(builds.index(build) - middle))]
    lacking = (one for one in near[:_MOST_PROBES] if len(one.pairs) < _PROBE_PAIRS and not one.is_spent)
    least = min(lacking, key=lambda one: len(one.pairs), default=None)
    return Request("check", least.old, least.new, 2) if least else None


def _alike_after(timeline: Timeline, index: int, trial: Trial) -> Iterator[str | None]:
    """Yields the next nights' builds, until one of them has another step."""
    for later in range(index + 1, min(index + PATIENCE, timeline.last) + 1):
        own = timeline.against_control(later)
        if not own or own.old != trial.old or abs(own.size) > LARGEST:
            return
        yield own.new
