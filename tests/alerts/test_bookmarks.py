"""Judging on from a bookmark gives the verdict of a replay, whatever happens to the past meanwhile."""

import json
import random
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from gpubench_ops.alerts import detection, triage
from gpubench_ops.analysis.steps import detections
from gpubench_ops.analysis.verdict import bookmark, judge
from gpubench_ops.analysis.verdict.history import HistoryReading
from gpubench_ops.records import Purpose
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.backup import back_up, restore
from gpubench_ops.warehouse.undoing import undo_imports
from tests.alerts.histories import add, checked, noisy
from tests.warehouse_fixtures import open_at

FIRST, NIGHTS = 20, 70


@pytest.fixture
def compared(monkeypatch):
    """Judges everything twice. Counts the verdicts that read on, and those that had to start again."""
    counts, ranges, read = Counter(), [], HistoryReading.read

    def noting(self, points, detected):
        ranges.append(points)
        read(self, points, detected)

    def both_ways(evidence, limits, mark):
        replayed = judge(evidence, limits)
        ranges.clear()
        verdict = judge(evidence, limits, mark)
        assert verdict == replayed and json.dumps(verdict.bookmark) == json.dumps(replayed.bookmark)
        counts["read on" if ranges[0].start > 1 else "started again"] += 1
        counts["with findings"] += bool(verdict.findings)
        return verdict

    monkeypatch.setattr(HistoryReading, "read", noting)
    monkeypatch.setattr(detection, "judge", both_ways)
    return counts


class Life:
    """One series with upgrades, roll-backs, steps and bad nights, and a user who keeps changing its past."""

    def __init__(self, seed, folder):
        self.chance, self.folder, self.warehouse = random.Random(seed), folder, open_warehouse()
        self.levels, self.nightly, self.imported, self.excluded = [100.0], [], [], []
        self.drivers, self.night = {}, FIRST

    def store(self, night, level, purpose):
        values = [level * self.chance.gauss(1, 0.006)]
        fields = {"driver": self.drivers.get(night, "old")}
        return add(self.warehouse, values, start=night, purpose=purpose, fingerprint=lambda _: fields)[0].id

    def live_a_night(self):
        chance, levels = self.chance, self.levels
        self.night += 1
        self.drivers[self.night] = self.drivers.get(self.night - 1, "old")
        if self.night % 9 == 0:
            if len(levels) > 1 and chance.random() < 0.3:
                levels.pop()
            else:
                levels.append(levels[-1] * chance.choice([0.4, 0.85, 0.9, 0.97, 1.1]))
            if chance.random() < 0.7:
                self.drivers[self.night] = f"d{len(levels)}"
        luck = 0.7 if chance.random() < 0.05 else 1
        self.nightly.append(self.store(self.night, levels[-1] * luck, Purpose.NIGHTLY))

    def rerun(self):
        night = self.night - self.night % 9  # an upgrade's, and perhaps days late
        for _ in range(3):
            self.store(night, self.levels[-1], Purpose.CONFIRMATION)

    def exclude(self):
        self.excluded.append(self.chance.choice(self.nightly))
        with self.warehouse.writing() as session:
            triage.exclude(session, self.excluded[-1])

    def include(self):
        with self.warehouse.writing() as session:
            for id_ in self.excluded[-1:]:
                triage.include(session, id_)

    def accept(self):
        for alert in checked(self.warehouse).alerts[-1:]:
            with self.warehouse.writing() as session:
                triage.accept(session, alert.id)

    def import_late(self):
        level = self.chance.choice([100, 120])
        self.imported = [self.store(night, level, Purpose.IMPORTED) for night in range(FIRST - 8, FIRST)]

    def undo(self):
        with self.warehouse.writing() as session:
            undo_imports(session, self.imported)

    def restore(self):
        with closing(self.warehouse):
            back_up(self.warehouse, path := self.folder / f"backup-{self.night}.db")
        self.warehouse = open_at(f"sqlite:///{self.folder}/restored-{self.night}.db")
        restore(path, self.warehouse)


@pytest.mark.parametrize("seed", range(4))
def test_reading_on_agrees_with_a_replay(seed, compared, tmp_path):
    life = Life(seed, tmp_path)
    events = [
        life.rerun,
        life.exclude,
        life.include,
        life.accept,
        life.accept,
        life.import_late,
        life.undo,
    ] * 2
    due = dict(
        zip(life.chance.sample(range(10, NIGHTS), len(events) + 1), [*events, life.restore], strict=True)
    )
    for night in range(NIGHTS):
        life.live_a_night()
        if night in due:
            due[night]()
        if life.chance.random() < 0.8:  # the analysis may miss a night
            checked(life.warehouse)
    life.warehouse.close()
    assert compared["read on"] > 35 and compared["started again"] > 3 and compared["with findings"] > 10


def test_a_bookmark_serves_after_it_is_stored_but_not_for_other_code(warehouse, compared, monkeypatch):
    add(warehouse, noisy(100, 20) + noisy(80, 10))
    for night in (30, 31, 32):
        if night == 32:
            monkeypatch.setattr(bookmark, "_code_hash", lambda: b"another release")
        add(warehouse, [80], start=night)
        assert len(checked(warehouse).alerts) == 1
    assert (compared["started again"], compared["read on"]) == (2, 1)


@pytest.mark.parametrize("seed", range(10))
def test_steps_are_the_same_wherever_their_reading_pauses(seed):
    chance = np.random.default_rng(seed)
    steps = chance.choice([0, 0.03, -0.1, 0.2], size=330, p=[0.97, 0.01, 0.01, 0.01]).cumsum()
    series = steps + chance.normal(0, 0.01, 330)
    series[200:202] += 0.3
    found, read = [], 0
    while read < len(series):
        end = read + int(chance.integers(1, 12))
        found += detections(series[:end], known=tuple(found), read=read)
        read = end
    assert found == list(detections(series)) and len(found) > 2
