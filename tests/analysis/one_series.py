"""One simulated series, with its control, judged night by night. It has no warehouse, so it is quick."""

import math
import random
from datetime import date, timedelta

from gpubench_ops.analysis.screen import MOST_NIGHTLY_PAIRS, looks_changed
from gpubench_ops.analysis.verdict import Verdict, judge
from gpubench_ops.analysis.verdict.evidence import Commit, Evidence
from gpubench_ops.experiments.investigator import PURPOSES
from gpubench_ops.records import TOKENS_PER_S, Metric, Purpose, Status
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import Acceptance, BuildPair, Night

FIRST = date(2026, 1, 1)


def history(values: list[float], metric: Metric = TOKENS_PER_S, **fields: list[str | None]) -> Evidence:
    """Returns the evidence of an imported history. Each keyword has a fingerprint field's value for each night."""
    nights = [
        Night(FIRST + timedelta(days=n), value, "ok", None, None, [], f"r{n}", str(n), "imported")
        for n, value in enumerate(values)
    ]
    fingerprints = {
        str(n): {k: known for k, v in fields.items() if (known := v[n])} for n in range(len(values))
    }
    return Evidence(metric, nights, fingerprints)


class OneSeries:
    def __init__(self, seed=0, process=0.01, night=0.03, outliers=0.0, scatter=0.0, *, control=True):
        self.rng, self.has_control = random.Random(seed), control
        self._noise = {"process": process, "night": night, "outliers": outliers, "build": scatter}
        self.commits: list[Commit] = []
        self.speeds: dict[str, float | Status] = {}
        self.rewritten: set[str] = set()  # commits that no longer revert cleanly
        self.culprits = {}  # proven on other series
        self.culprits_of_its_case = []
        self.machine, self.driver, self.processes = 1.0, "1", 0
        self.verdict = Verdict()
        self._speed, self._tonight = 1000.0, 1.0
        self._costs: dict[str, float] = {}  # what is left of each commit's factor
        self._nights: list[Night] = []
        self._fingerprints: dict[str, dict[str, str]] = {}
        self._stored = {
            "processes": [],
            "pairs": [],
            "steps": [],
            "acceptances": [],
            "ranges": {},
            "reverts": {},
        }

    def push(self, factor=1.0, subject=None, fails=None):
        name = f"c{len(self.commits)}"
        self._speed *= factor
        self._costs[name] = factor
        self.commits.append(Commit(name, name, subject or f"Change {name}."))
        self.speeds[name] = fails or self._speed * self.rng.lognormvariate(0, self._noise["build"])
        return name

    def fix(self, name, left=1.0, subject=None):
        """Pushes a commit that leaves this much of an earlier one's factor."""
        factor, self._costs[name] = left / self._costs[name], left
        return self.push(factor, subject)

    def revert(self, name):
        return self.fix(name, subject=f'Revert "Change {name}."')

    def accept(self, culprit):
        (found,) = (found for found in self.verdict.findings if found.culprit == culprit)
        nights, change = (found.last_good.night, found.first_bad.night), found.change
        number = len(self._stored["acceptances"]) + 1
        self._stored["acceptances"].append(
            Acceptance(
                number,
                found.kind,
                None,
                found.builds,
                found.machine,
                nights,
                change.change_pct,
                change.low_pct,
            )
        )

    def quiet(self, nights, commits=3):
        for _ in range(nights):
            for _ in range(commits):
                self.push()
            self.night()
        return self.verdict

    def night(self, *, investigate=True, most_pairs=MOST_NIGHTLY_PAIRS):
        self._tonight = self.rng.lognormvariate(0, self._noise["night"])
        build, plan = self.commits[-1].build, self.verdict.control_plan
        night, control, first = (
            FIRST + timedelta(days=len(self._nights)),
            None,
            len(self._stored["processes"]),
        )
        if plan and self.has_control:
            stays = plan.machine.get("driver", self.driver) == self.driver
            control = (stays and plan.control) or next(iter(plan.candidates), None)
        differences = []
        while control and control != build and len(differences) < most_pairs:
            pair, expected = self._pair(night, Purpose.NIGHTLY, control, build), plan.expectation
            if not (pair.old.value and pair.new.value):
                break
            differences.append(math.log(pair.old.value / pair.new.value))
            if len(differences) >= expected.fewest_pairs and not looks_changed(differences, expected):
                break
        if len(self._stored["processes"]) == first:
            self._stored["processes"] += [self._run(night, Purpose.NIGHTLY, build) for _ in range(3)]
        runs = sorted(self._stored["processes"][first:], key=lambda run: run.value or 0)
        self._nights.append(runs[len(runs) // 2])
        return self.investigate(with_the_gpu=investigate)

    def investigate(self, *, with_the_gpu=True):
        self._judge()
        night, before = self._nights[-1].night, self.processes
        while requests := [r for r in self.verdict.requests if with_the_gpu or not r.needs_a_gpu]:
            assert self.processes - before < 1500, f"it keeps asking for {requests[0]}"
            self._serve(night, requests[0])
            self._judge()
        return self.verdict

    def blame_elsewhere(self, name, change_pct=-10):
        """Takes a commit as proven on another series, whose search has listed the commits around it."""
        self.culprits["regression", name] = [change_pct]
        self._stored["ranges"]["c0", self.commits[-1].build] = list(self.commits)

    def pair_with_parent(self, name, times=4):
        for _ in range(times):
            self._pair(self._nights[-1].night, Purpose.BISECTION, f"c{int(name[1:]) - 1}", name)

    def confirm(self, old, new, times=4):
        for _ in range(times):
            self._pair(self._nights[-1].night, Purpose.CONFIRMATION, old, new)

    def pair_with_control(self):
        last = self._stored["pairs"][-1]
        self._pair(last.night, Purpose.NIGHTLY, last.old_build, last.new_build)

    def exclude(self, index):
        """Takes away one night's own results."""
        night = self._nights.pop(index)
        self._stored["excluded"] = [night._replace(value=None)]
        for name in ("processes", "pairs"):
            own = self._stored[name]
            own[:] = [one for one in own if (one.night, one.purpose) != (night.night, Purpose.NIGHTLY)]

    def evidence(self):
        return Evidence(
            TOKENS_PER_S,
            self._nights,
            self._fingerprints,
            runs_old_builds=True,
            culprits=self.culprits,
            culprits_of_its_case=self.culprits_of_its_case,
            **self._stored,
        )

    def _judge(self):
        self.verdict = judge(self.evidence())
        self._stored["steps"] += self.verdict.steps

    def _serve(self, night, request):
        aim, old, new, times = request[:4]
        if aim == "list":
            self._stored["ranges"][old, new] = self.commits[int(old[1:]) : int(new[1:]) + 1]
        elif aim == "revert":
            self._stored["reverts"][old, new] = None if old in self.rewritten else f"{new} less {old}"
            if old not in self.rewritten:
                self.speeds[f"{new} less {old}"] = self.speeds[new] / self._costs[old]
        for _ in range(times * request.needs_a_gpu):
            if aim == "rerun":
                self._stored["processes"].append(
                    self._run(night, Purpose.CONFIRMATION, self.commits[-1].build)
                )
            else:
                self._pair(night, PURPOSES.get(aim, Purpose.CONFIRMATION), old, new)

    def _pair(self, night, purpose, old, new):
        runs = [self._run(night, purpose, build) for build in (old, new)]
        if purpose in (Purpose.NIGHTLY, Purpose.CONFIRMATION) and new == self.commits[-1].build:
            self._stored["processes"].append(runs[1])
        sides = (Observation(run.value, failure=Status(run.status) if run.failed else None) for run in runs)
        ids = tuple(run.result_id for run in runs), tuple(run.fingerprint_id for run in runs)
        self._stored["pairs"].append(BuildPair(night, purpose, old, new, *sides, *ids))
        return self._stored["pairs"][-1]

    def _run(self, night, purpose, build):
        self.processes += 1
        self._fingerprints[fingerprint := f"{build} {self.driver}"] = {"build": build, "driver": self.driver}
        run = Night(night, None, "ok", None, None, [], f"r{self.processes}", fingerprint, purpose)
        if isinstance(speed := self.speeds[build], Status):
            return run._replace(status=speed)
        outlier = self.rng.uniform(0.7, 0.9) if self.rng.random() < self._noise["outliers"] else 1
        speed *= self.machine * self._tonight * outlier
        return run._replace(value=speed * self.rng.lognormvariate(0, self._noise["process"]))
