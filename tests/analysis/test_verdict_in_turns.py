"""A series whose processes are noisy, and whose servers taking turns are not."""

import pytest

from gpubench_ops.analysis.verdict.timeline import timeline_of
from gpubench_ops.experiments.investigator import PURPOSES
from gpubench_ops.records import Purpose
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import BuildPair
from tests.analysis.one_series import OneSeries

SEEDS = range(20)


class Served(OneSeries):
    """`unlike` has the commits whose effect on the server is another."""

    def __init__(self, seed, *, process=0.04, serves=True):
        super().__init__(seed, process=process)
        self.turns = self._stored["turns"] = []
        self.unlike, self._serves = {}, serves

    def _serve(self, night, request):
        if not (request.in_turns and self._serves):
            return super()._serve(night, request)
        purpose = PURPOSES.get(request.aim, Purpose.CONFIRMATION)
        for _ in range(request.times):
            runs = [self._run(night, purpose, build) for build in request[1:3]]
            sides = (Observation(self._served(build)) for build in request[1:3])
            ids = tuple(run.result_id for run in runs), tuple(run.fingerprint_id for run in runs)
            self.turns.append(BuildPair(night, purpose, *request[1:3], *sides, *ids, "turns"))
        return None

    def _served(self, build):
        speed = 0.8 * self.speeds[build] * self.rng.lognormvariate(0, 0.008)
        for name, factor in self.unlike.items():
            speed *= factor / self._costs[name] if int(build[1:]) >= int(name[1:]) else 1
        return speed

    def lose(self, factor, *, elsewhere=False):
        self.quiet(6)
        self.push()
        culprit, before = self.push(factor), self.processes
        self.push()
        if elsewhere:
            self.blame_elsewhere(culprit)
        return culprit, before

    def named(self, nights=1):
        for _ in range(nights):
            if found := [f for f in self.night().findings if f.kind == "regression" and f.verified]:
                return found
            self.push()
        return []


def test_a_commit_that_slowed_prompts_is_proven_on_generation_in_far_fewer_loads():
    def tried(serves):
        found, loads = [], 0
        for series in (Served(seed, serves=serves) for seed in SEEDS):
            culprit, before = series.lose(0.95, elsewhere=True)
            found += [one for one in series.named() if one.culprit == culprit]
            loads += series.processes - before
        return found, loads / len(found)

    (found, loads), (by_processes, more_loads) = tried(serves=True), tried(serves=False)
    assert len(found) >= max(16, len(by_processes)) and loads < more_loads / 2
    served = [one for one in found if one.change.method == "turns"]
    assert len(served) >= 16 and all("taking turns" in one.evidence for one in served)
    assert sum(one.change.low_pct < -5 < one.change.high_pct for one in served) >= len(served) - 2


def test_turns_raise_nothing_on_quiet_nights_and_teach_the_processes_nothing():
    turns = 0
    for series in map(Served, SEEDS[:8]):
        assert not series.quiet(25).findings and not series.evidence().steps
        with_turns, turns = timeline_of(series.evidence()).trials.usual.noise, turns + len(series.turns)
        series.turns.clear()
        assert timeline_of(series.evidence()).trials.usual.noise == with_turns
    assert turns > 10


@pytest.mark.parametrize("factor", [0.88, 0.7])
def test_a_loss_that_the_server_lacks_is_still_named_by_processes(factor):
    named = 0
    for series in map(Served, SEEDS[:10]):
        culprit, _ = series.lose(factor)
        series.unlike[culprit] = 1
        named += [(one.culprit, one.change.method) for one in series.named(5)] == [(culprit, "processes")]
    assert named >= 9


def test_a_large_loss_of_the_server_alone_is_not_laid_to_the_series():
    for series in map(Served, SEEDS[:10]):
        culprit, _ = series.lose(1, elsewhere=True)
        series.unlike[culprit] = 0.7
        assert not series.named()


def test_a_step_in_turns_is_stored_once_and_its_revert_ends_it():
    series = Served(1)
    culprit, _ = series.lose(0.9)
    assert [one.culprit for one in series.named(3)] == [culprit]
    steps = list(series.evidence().steps)
    assert "turns" in {step.change.method for step in steps}
    series._judge()
    assert series.evidence().steps == steps
    series.revert(culprit)
    (found,) = (one for one in series.quiet(4).findings if one.kind == "regression")
    assert found.ending.resolution == "fixed"


def test_a_quiet_series_asks_for_no_turns():
    series = Served(0, process=0.005)
    series.lose(0.95)
    assert series.named() and not series.turns
