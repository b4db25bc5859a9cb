"""One simulated series, with its control, judged night by night. It has no warehouse, so it is quick."""

import math
import random
from collections import defaultdict
from datetime import date, timedelta

from gpubench_ops.analysis.screen import MOST_NIGHTLY_PAIRS, looks_changed
from gpubench_ops.analysis.verdict import Verdict, judge
from gpubench_ops.analysis.verdict.evidence import Commit, Evidence
from gpubench_ops.records import TOKENS_PER_S, Metric, Purpose, Status
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import BuildPair, Night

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
    def __init__(
        self,
        seed: int = 0,
        process: float = 0.01,
        night: float = 0.03,
        outliers: float = 0,
        *,
        control: bool = True,
    ) -> None:
        self.rng, self._noise, self._has_control = random.Random(seed), (process, night, outliers), control
        self.commits: list[Commit] = []
        self.speeds: dict[str, float | Status] = {}
        self.machine, self.driver, self.processes = 1.0, "1", 0
        self.accepted: frozenset[str | date] = frozenset()
        self.verdict = Verdict()
        self._speed, self._tonight = 1000.0, 1.0
        self._nights: list[Night] = []
        self._pairs: list[BuildPair] = []
        self._fingerprints: dict[str, dict[str, str]] = {}
        self._attempts: dict[date, list[Status | None]] = defaultdict(list)
        self._reruns: dict[date, list[Observation]] = defaultdict(list)
        self._ranges: dict[tuple[str, str], list[Commit]] = {}

    def push(self, factor: float = 1, subject: str | None = None, fails: Status | None = None) -> str:
        name = f"c{len(self.commits)}"
        self._speed *= factor
        self.commits.append(Commit(name, name, subject or f"Change {name}."))
        self.speeds[name] = fails or self._speed
        return name

    def revert(self, name: str, factor: float) -> str:
        return self.push(1 / factor, f'Revert "Change {name}."')

    def quiet(self, nights: int, commits: int = 3) -> Verdict:
        for _ in range(nights):
            for _ in range(commits):
                self.push()
            self.night()
        return self.verdict

    def night(self, *, investigate: bool = True) -> Verdict:
        self._tonight = self.rng.lognormvariate(0, self._noise[1])
        build, outlook, night = (
            self.commits[-1].build,
            self.verdict.outlook,
            FIRST + timedelta(days=len(self._nights)),
        )
        control = outlook and self._has_control and (outlook.control or next(iter(outlook.candidates), None))
        runs, differences = [], []
        while outlook and control and control != build and len(runs) < MOST_NIGHTLY_PAIRS:
            pair = self._pair(night, Purpose.NIGHTLY, control, build)
            runs.append(pair.new)
            if not (pair.old.value and pair.new.value):
                break
            differences.append(math.log(pair.old.value / pair.new.value))
            if len(runs) >= outlook.expectation.fewest_pairs and not looks_changed(
                differences, outlook.expectation
            ):
                break
        runs = runs or [self._run(build) for _ in range(3)]
        self._attempts[night] += [run.failure for run in runs]
        self._fingerprints[str(night)] = {"build": build, "driver": self.driver}
        middle = sorted(runs, key=lambda run: run.value or 0)[len(runs) // 2]
        self._nights.append(
            Night(
                night, middle.value, middle.failure or "ok", None, None, [], str(night), str(night), "nightly"
            )
        )
        self.verdict = judge(self.evidence())
        while investigate and self.verdict.requests:
            self._serve(night, build)
            self.verdict = judge(self.evidence())
        return self.verdict

    def more_nightly_pairs(self, count: int) -> None:
        last = next(pair for pair in reversed(self._pairs) if pair.purpose is Purpose.NIGHTLY)
        for _ in range(count):
            self._pair(last.night, last.purpose, last.old_build, last.new_build)

    def hold_back(self, index: int) -> None:
        self._nights[index] = self._nights[index]._replace(quarantine="held back")

    def evidence(self) -> Evidence:
        return Evidence(
            TOKENS_PER_S, self._nights, self._fingerprints, self._attempts, self._reruns, self._pairs, self._ranges,
            accepted=self.accepted, runs_old_builds=True,
        )  # fmt: skip

    def _serve(self, night: date, build: str) -> None:
        aim, old, new, times = self.verdict.requests[0]
        if aim == "list":
            self._ranges[old, new] = self.commits[int(old[1:]) : int(new[1:]) + 1]
            return
        for _ in range(times):
            if aim == "rerun":
                self._reruns[night].append(self._run(build))
                self._attempts[night].append(self._reruns[night][-1].failure)
            else:
                self._pair(
                    night,
                    {"search": Purpose.BISECTION, "link": Purpose.CONTROL}.get(aim, Purpose.CONFIRMATION),
                    old,
                    new,
                )

    def _pair(self, night: date, purpose: Purpose, old: str, new: str) -> BuildPair:
        self._pairs.append(BuildPair(night, purpose, old, new, self._run(old), self._run(new)))
        return self._pairs[-1]

    def _run(self, build: str) -> Observation:
        self.processes += 1
        if isinstance(speed := self.speeds[build], Status):
            return Observation(None, failure=speed)
        outlier = self.rng.uniform(0.7, 0.9) if self.rng.random() < self._noise[2] else 1
        return Observation(
            speed * self.machine * self._tonight * outlier * self.rng.lognormvariate(0, self._noise[0])
        )
