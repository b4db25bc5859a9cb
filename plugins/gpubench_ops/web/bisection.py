"""A search for a commit, as it is drawn: each commit once, in git's order, with what it measured."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.view import AlertView
from gpubench_ops.analysis.verdict.evidence import Commit, brought_in
from gpubench_ops.records.bisection import Bisection, BisectionStep
from gpubench_ops.warehouse.tables.alerts import CommitRange
from gpubench_ops.warehouse.tables.results import Series


class Tried(NamedTuple):
    commit: str
    subject: str | None
    role: str  # before, at fault, suspect or after
    value: float | None  # the median of its runs
    runs: int
    failures: int
    not_run: int  # commits between the one above and this


class SearchView(NamedTuple):
    series: Series | None  # the one that was measured
    commits: list[Tried]
    steps: list[BisectionStep]


def _in_git_order(session: Session, series: Series, wanted: Collection[str]) -> dict[str, str | None]:
    """Returns the commits, with their subjects, of the shortest stored range that holds all of these."""
    rows = session.scalars(select(CommitRange).filter_by(environment=CommitRange.key_of(series)))
    ranges = {(row.old, row.new): [Commit(*commit) for commit in row.commits] for row in rows}

    def flat(commits: Sequence[Commit]) -> dict[str, str | None]:
        # A merge comes after what it brings in.
        placed = sorted(
            brought_in(ranges, commits), key=lambda one: (one[0], one[1].commit == commits[one[0]].commit)
        )
        return {one.commit: one.subject for one in (*commits[:1], *(commit for _, commit in placed))}

    whole = (listed for listed in map(flat, ranges.values()) if all(commit in listed for commit in wanted))
    return min(whole, key=len, default={})


def _by_verdict(bisection: Bisection, steps: Sequence[BisectionStep], wanted: Collection[str]) -> list[str]:
    """Without a range, the order is the search's: each good probe lay after the last, and each bad one before."""
    last_good, first_bad = _ends(bisection)
    marked = {
        mark: [step.commit for step in steps if step.verdict == mark and step.against == bisection.good]
        for mark in ("good", "bad")
    }
    before = [one for one in (bisection.good, *marked["good"]) if one != last_good] + [last_good]
    after = [first_bad] + [one for one in (*marked["bad"][::-1], bisection.bad) if one != first_bad]
    return list(dict.fromkeys([*before, *(one for one in wanted if one not in after), *after]))


def _ends(bisection: Bisection) -> tuple[str, str]:
    culprit = bisection.culprit
    return (
        (culprit.against, culprit.commit)
        if culprit
        else bisection.narrowed or (bisection.good, bisection.bad)
    )


def _tried(
    bisection: Bisection, steps: Sequence[BisectionStep], listed: Mapping[str, str | None]
) -> list[Tried]:
    runs: dict[str, list[float]] = defaultdict(list)
    for step in steps:
        pairs = step.pairs if step.method == "processes" else ()  # a server's speeds are on another scale
        runs[step.against] += [old for old, _ in pairs]
        runs[step.commit] += [new for _, new in pairs]
    shown = dict.fromkeys([bisection.good, *runs, *_ends(bisection), bisection.bad])
    at = {commit: index for index, commit in enumerate(listed or _by_verdict(bisection, steps, shown))}
    subjects = {**listed, **{step.commit: step.subject for step in steps if step.subject}}
    last_good, first_bad = (at[end] for end in _ends(bisection))
    tried: list[Tried] = []
    for commit in sorted(shown, key=at.__getitem__):
        role = "before" if at[commit] <= last_good else "after" if at[commit] > first_bad else "suspect"
        values = list(filter(None, runs[commit]))
        tried.append(
            Tried(
                commit,
                subjects.get(commit),
                "at fault" if bisection.culprit and at[commit] == first_bad else role,
                statistics.median(values) if values else None,
                len(runs[commit]),
                len(runs[commit]) - len(values),
                at[commit] - at[tried[-1].commit] - 1 if tried else 0,
            )
        )
    return tried


def read_search(session: Session, alert: AlertView) -> SearchView | None:
    if not (bisection := alert.bisection):
        return None
    steps = [*bisection.steps, *filter(None, [bisection.proof])]
    own = [s for s in alert.series if f"{s.environment_label} / {s.model} / {s.test_label}" == bisection.case]
    series = next((session.get(Series, s.series_id) for s in own or alert.series if s.series_id), None)
    wanted = {
        bisection.good,
        bisection.bad,
        *_ends(bisection),
        *(c for s in steps for c in (s.against, s.commit)),
    }
    listed = _in_git_order(session, series, wanted) if series else {}
    # Several metrics can share a case's name, and then the unit is not known.
    return SearchView(series if len(own) == 1 else None, _tried(bisection, steps, listed), steps)
