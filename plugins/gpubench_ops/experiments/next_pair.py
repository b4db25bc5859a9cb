"""How a comparison's next pair is run: which points take turns, and how many samples a process takes."""

from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from gpubench_ops.analysis.agreement import are_noisy
from gpubench_ops.experiments.loop import Experiment
from gpubench_ops.experiments.together import together_in
from gpubench_ops.records import Point
from gpubench_ops.runner.registry import all_suites


def plan_next_pair(
    experiment: Experiment, points: Sequence[Point], configured: Mapping[str, JsonValue]
) -> None:
    """Only a comparison does this: an alert's pairs must have the noise that its series' nights have shown."""
    together = together_in(experiment)

    def wants_turns(point: Point) -> bool:
        alike = together.members if together and point in together.members else [point]
        return bool(experiment.turns.pairs[point]) or are_noisy([experiment.pairs[one] for one in alike])

    # Those that are done too, since a prompt may be in the midst of their turns.
    experiment.turns.wanted = list(filter(wants_turns, experiment.new.points))
    if experiment.results:
        suite, earlier = (
            all_suites()[experiment.new.suite],
            [one for pair in experiment.results for one in pair],
        )
        experiment.turns.consider(experiment.new, experiment.results)
        by_processes = [point for point in points if not experiment.takes_turns(point)]
        chosen = suite.settings_after(suite.settings_type.model_validate(configured), by_processes, earlier)
        experiment.old, experiment.new = (
            job.replace(settings=chosen.model_dump(mode="json")) for job in (experiment.old, experiment.new)
        )
