"""Asks both sides of a comparison for their cases, where only running a suite's program shows them."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.experiments.loop import Experiment, Experimenter
from gpubench_ops.home import state_folder
from gpubench_ops.records import Result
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


def with_listed_points(
    experimenter: Experimenter, experiments: Sequence[Experiment], tests: Sequence[str]
) -> list[Experiment]:
    """Adds the listed points that these patterns choose, and returns the experiments that then have any."""
    seen = {point.test for one in experiments for point in one.new.points}
    for experiment in (one for one in experiments if all_suites()[one.new.suite].lists_points(one.new)):
        results = listings(experimenter, experiment)
        listed = [point for result in results for point in ListedFacts.of(result).listed]
        if not listed and (failed := next((one for one in results if one.status.is_failure), None)):
            if not experiment.new.points:
                raise InputError(f"{failed.job.label}: its cases cannot be listed: {failed.detail}")
            continue  # its other points fail in the same way
        seen |= {point.test for point in listed}
        named = [point.test for point in listed if matches(tests or ["*"], point.test)]
        # The check of `NAME` goes with each of its cases, `NAME(...)`: fast and wrong is no gain.
        wanted = {*named, *(test.partition("(")[0] for test in named)}
        chosen = (p for p in listed if p.test in (wanted if metric_of(p).has_limit else named))
        points = list(dict.fromkeys([*experiment.new.points, *chosen]))
        experiment.old, experiment.new = (
            job.replace(points=points) for job in (experiment.old, experiment.new)
        )
    refuse_unmatched(tests, seen, "test of these jobs")
    if not (measurable := [one for one in experiments if one.new.points]):
        raise InputError("the chosen jobs list no case to compare")
    return measurable
