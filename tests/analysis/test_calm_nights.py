"""Skipping the old nights that showed nothing changes no verdict, whatever happens to them later."""

import json

import pytest

from gpubench_ops.analysis import verdict
from gpubench_ops.analysis.verdict import calm, judge
from gpubench_ops.records import Purpose
from tests.analysis.one_series import OneSeries


def judged_both_ways(series, bookmark, monkeypatch):
    """Returns the verdict, and the nights that were weighed for the bookmark."""
    weighed, is_calm = [], calm._is_calm
    with monkeypatch.context() as patch:
        patch.setattr(calm, "_is_calm", lambda timeline, at: weighed.append(at) or is_calm(timeline, at))
        found = judge(series.evidence(), bookmark=json.loads(json.dumps(bookmark)))
        patch.setattr(verdict, "calm_nights", lambda *_: (frozenset(), None))
        assert found == judge(series.evidence())
    assert found.bookmark == judge(series.evidence()).bookmark
    return found, weighed


@pytest.mark.parametrize("seed", range(3))
def test_a_long_life_has_the_verdicts_of_a_replay(seed, monkeypatch):
    series, bookmark, weighed = OneSeries(seed, outliers=0.01), None, []
    for night in range(125):
        if night == 25:
            culprit = series.push(0.9)
        if night == 32:
            series.revert(culprit)
        series.push()
        if night in (45, 110):
            series.driver, series.machine = str(night), series.machine * 0.8
        series.night()
        if night >= 78:
            found, own = judged_both_ways(series, bookmark, monkeypatch)
            bookmark, weighed = found.bookmark, weighed + own
    assert len(found.findings) >= 3 and len(bookmark["code"]["others"]) < 15
    assert weighed[-40:] == list(range(20, 60))


def pair_again(series):
    """More pairs prove that an old night's build was slow after all."""
    old = next(pair for pair in series.evidence().pairs[12:] if pair.purpose is Purpose.NIGHTLY)
    series.speeds[old.new_build] *= 0.7
    for _ in range(12):
        series._pair(series.evidence().nights[-1].night, Purpose.CONFIRMATION, old.old_build, old.new_build)


@pytest.mark.parametrize("change", [pair_again, lambda series: series.exclude(9)], ids=["pairs", "exclusion"])
def test_a_change_to_the_past_has_every_night_weighed_again(change, monkeypatch):
    series = OneSeries()
    bookmark = series.quiet(90, commits=1).bookmark
    assert judged_both_ways(series, bookmark, monkeypatch)[1] == []
    change(series)
    assert judged_both_ways(series, bookmark, monkeypatch)[1] == list(range(20))
