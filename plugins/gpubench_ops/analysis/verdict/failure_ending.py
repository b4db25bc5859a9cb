"""Is a failure still its culprit's? Between two nights it may have been fixed, and another have taken its place."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpubench_ops.analysis.bisection import CommitMark, Probe, next_step
from gpubench_ops.analysis.verdict.evidence import Evidence
from gpubench_ops.analysis.verdict.failure_search import PROBE, PROOF, Symptom
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.trials import Trials
from gpubench_ops.records.history import Night

_MOST_COMMITS = 16  # that are built to find one between two failures; a round number


class Respite(NamedTuple):
    """A build that does not fail, and the first night after it."""

    build: str
    night: Night


@dataclass
class FailureEnding:
    """Reverts the culprit on each new build. Where that stops helping, it looks for a commit that runs."""

    evidence: Evidence
    trials: Trials
    symptom: Symptom
    parent: str
    culprit: str
    is_accepted: bool  # then only git is asked each night, and not the GPU
    requests: list[Request] = field(default_factory=list)

    def respite(self, failed: Sequence[Night]) -> Respite | None:
        """`failed` has the runs that showed it, from the first."""
        firsts = {self.evidence.build(one): one for one in reversed(failed)}
        builds = [build for build in dict.fromkeys(map(self.evidence.build, failed)) if build]
        sure: str | None = builds[0]  # the latest build that fails for the culprit alone
        for build in builds[1:]:
            helps = self._reverting_helps(build, ask=build == builds[-1])
            if helps is False and sure and (good := self._good_between(sure, build)):
                later = [commit.build for commit in self.evidence.ranges[sure, build]]
                later = later[later.index(good) :]
                return Respite(good, firsts[next(one for one in builds if one in later[1:])])
            sure = sure if helps is None else build if helps else None
        return None

    def _reverting_helps(self, build: str, *, ask: bool) -> bool | None:
        if (self.culprit, build) not in self.evidence.reverts:
            self.requests += [Request("revert", self.culprit, build)] * ask
            return None
        if (reverted := self.evidence.reverts[self.culprit, build]) in (None, build):
            return False
        mark = self.symptom.mark(self.trials.of(str(reverted), build).sides[0], PROBE)
        mark = mark or ("good" if self.is_accepted else None)
        self.requests += [Request("retest", str(reverted), build)] * (ask and not mark)
        return mark == "good" if mark else None

    def _good_between(self, old: str, new: str) -> str | None:
        if (commits := self.evidence.ranges.get((old, new))) is None:
            self.requests.append(Request("list", old, new))
            return None
        builds, failing = [commit.build for commit in commits], dict[str, CommitMark]()
        for build in builds[1:-1]:
            runs = self.trials.of(self.parent, build).sides[1]
            if (mark := self.symptom.mark(runs, PROOF)) == "good":
                return build
            if mark or (runs and all(one.value is None for one in runs)):
                failing[build] = "skip"
        is_due = len(builds) > 2 and len(failing) < _MOST_COMMITS
        if is_due and isinstance(probe := next_step(builds, failing), Probe):
            self.requests.append(Request("search", self.parent, probe.commit))
        return None
