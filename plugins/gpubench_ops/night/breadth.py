"""Chooses the few small cases with which a night sees every environment and model family."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from gpubench_ops.night.cases import Candidate
from gpubench_ops.records import TOKENS_PER_S
from gpubench_ops.runner.registry import all_suites

Facet = Callable[[Candidate], object]  # what a case shows; cases with None show nothing of the kind


def environment_of(candidate: Candidate) -> str:
    return f"environment {candidate.job.environment.label}"


def family_of(candidate: Candidate) -> str | None:
    return f"model family {candidate.family}" if candidate.family else None


FIRST: tuple[Facet, ...] = (environment_of, family_of)
# A kernel belongs to one backend and serves one family. Loading, serving and output break by environment.
THEN: tuple[Facet, ...] = (
    lambda one: (one.family, one.job.environment.backend) if one.family else None,
    lambda one: (one.job.suite, one.job.environment.label),
)


def shows_speed(candidate: Candidate) -> bool:
    """Tells whether a case is llama-bench's, whose speeds show most regressions."""
    job = candidate.job
    is_bench = "llama-bench" in all_suites()[job.suite].needs.programs
    return is_bench and any(point.metric == TOKENS_PER_S.name for point in job.points)


def _groups(candidates: Sequence[Candidate], facet: Facet) -> dict[object, list[Candidate]]:
    """Returns the cases by what they show: those that show speed, where there are any."""
    groups: dict[object, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        if (value := facet(candidate)) is not None:
            groups[value].append(candidate)
    return {value: list(filter(shows_speed, group)) or group for value, group in groups.items()}


def covering(
    candidates: Sequence[Candidate], facets: Sequence[Facet], chosen: Sequence[Candidate]
) -> Iterator[Candidate]:
    """Yields a case for whatever the `chosen` ones lack. The caller adds those that it has time for.

    It goes by the model's size and not by measured time, so that it is the same case every night.
    """
    for facet in facets:
        groups = _groups(candidates, facet).values()
        for group in sorted(groups, key=lambda group: min(one.size_mib for one in group)):
            if {one.job.id for one in group}.isdisjoint(one.job.id for one in chosen):
                used = Counter(map(environment_of, chosen))
                yield min(group, key=lambda one: (one.size_mib, used[environment_of(one)], one.job.label))


def uncovered(candidates: Sequence[Candidate], job_ids: set[str]) -> list[str]:
    """Names the environments and families of which none of these jobs shows anything."""
    groups = (item for facet in FIRST for item in _groups(candidates, facet).items())
    return [str(name) for name, group in groups if job_ids.isdisjoint(one.job.id for one in group)]


def interleaved(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Returns one case of each model, then a second of each, and so on. Each model starts in another environment."""
    places = {name: n for n, name in enumerate(dict.fromkeys(map(environment_of, candidates)))}
    ranks: dict[str, int] = {}
    by_model: dict[str, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        by_model[candidate.job.model.name].append(candidate)
    for number, own in enumerate(by_model.values()):
        turns = {one.job.id: (places[environment_of(one)] - number) % len(places) for one in own}
        own.sort(key=lambda one: (not shows_speed(one), turns[one.job.id]))
        ranks |= {one.job.id: rank for rank, one in enumerate(own)}
    return sorted(candidates, key=lambda one: ranks[one.job.id])


def smallest_of_each_family(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """Returns, for each family, the cases that show its smallest model's speed. The smallest come first."""
    groups = _groups(list(filter(shows_speed, candidates)), family_of).values()
    firsts = [(min(group, key=lambda one: (one.size_mib, one.job.label)), group) for group in groups]
    return [
        [one for one in group if (one.job.suite, one.job.model) == (first.job.suite, first.job.model)]
        for first, group in sorted(firsts, key=lambda entry: entry[0].size_mib)
    ]
