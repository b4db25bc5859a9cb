"""Asks both sides of a comparison for their cases, where only running a suite's program shows them."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.experiments.loop import Experiment, Experimenter
from gpubench_ops.experiments.questions import Design
from gpubench_ops.home import state_folder
from gpubench_ops.records import Point, Result
from gpubench_ops.records.facts import ListedFacts
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.registry import all_suites, metric_of
from gpubench_ops.warehouse.narrowing import refuse_unmatched

log = logging.getLogger(__name__)


def listings(experimenter: Experimenter, experiment: Experiment) -> list[Result]:
    """Returns each side's `ListedFacts`, in a result that is not stored."""
    experimenter.run(experiment, lambda _: ())  # its builds are stored
    log.info("%s: listing its cases", experiment.new.label)
    with tempfile.TemporaryDirectory(dir=state_folder("scratch")) as folder:
        apart = Experimenter(experimenter.config, Path(folder), experimenter.deadline, warms_up=False)
        return [
            apart.run_alone(job.replace(lists_only=True, points=()))
            for job in (experiment.old, experiment.new)
        ]


def _chosen(listed: Sequence[Point], tests: Sequence[str]) -> list[Point]:
    """The check of `NAME` goes with each of its cases, `NAME(...)`: fast and wrong is no gain."""
    named = {point.test for point in listed if matches(tests or ["*"], point.test)}
    checked = named | {test.partition("(")[0] for test in named}
    return [point for point in listed if point.test in (checked if metric_of(point).has_limit else named)]


def add_listed_points(experimenter: Experimenter, design: Design, tests: Sequence[str]) -> None:
    """Adds the listed points that these patterns choose, and drops the experiments that still have none."""
    seen, faults = {point.test for one in design.experiments for point in one.new.points}, []
    are_all_found = bool(tests) and seen.issuperset(tests)
    for experiment in design.experiments:
        job = experiment.new
        if not all_suites()[job.suite].lists_points(job) or (are_all_found and not job.points):
            continue
        results = listings(experimenter, experiment)
        listed = [point for result in results for point in ListedFacts.of(result).listed]
        if not listed:
            faults.append(f"{job.label}: its cases cannot be listed: {results[-1].detail or 'it has none'}")
        seen |= {point.test for point in listed}
        points = list(dict.fromkeys([*job.points, *_chosen(listed, tests)]))
        experiment.old, experiment.new = (side.replace(points=points) for side in (experiment.old, job))
    design.experiments = [one for one in design.experiments if one.new.points]
    if faults and not design.experiments:
        raise InputError("\n".join(faults))
    refuse_unmatched(tests, seen, "test of these jobs")
    design.unchecked += faults
