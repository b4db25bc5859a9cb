"""The stop rule of a comparison: a row is measured for as long as more pairs can change the answer."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from gpubench_ops.analysis.gating import USUAL_PAIRS, gated, needs_more_runs
from gpubench_ops.analysis.paired import SAME_ALPHA
from gpubench_ops.analysis.planned import FEWEST_PLANNED, PrecisionPlan
from gpubench_ops.experiments.driver_verdicts import named
from gpubench_ops.experiments.loop import Experiment, Experimenter, is_settled
from gpubench_ops.experiments.next_pair import plan_next_pair
from gpubench_ops.experiments.together import Together, is_like, says_more, together_in
from gpubench_ops.records import Metric, Point
from gpubench_ops.records.change import Change, Method, Pair, SeriesChange
from gpubench_ops.reports.comparison import outcome_in_words

log = logging.getLogger(__name__)

# Of alpha, where either method could give the answer.
_SHARES: dict[Method, float] = {"turns": 0.8, "processes": 0.2}
# In a metric's smallest changes that matter: 2 points for a speed, and 10 for a load time.
_USUAL_PRECISION = 2
_SHARE_OF_A_CHANGE = 0.1  # a large one is known well enough to this share of its size
# Once another row has failed the gate: for a row that shows nothing, and for one that does.
_PAIRS_FOR_A_GLANCE, _PAIRS_FOR_A_LOOK = 2, 8
_PAIRS_TO_EXTRAPOLATE = 8
_SEQUENTIAL_WIDTH = 1.5  # about how much wider an interval is before its planned number of pairs
_HOPELESS = 3  # times the pairs that are allowed: an estimate of the pairs needed is seldom out by more


class Effort(NamedTuple):
    max_pairs: int = USUAL_PAIRS
    precision_pct: float | None = None  # percentage points, either way
    tolerance_pct: float | None = None

    def plan(self, metric: Metric) -> PrecisionPlan:
        usual = _USUAL_PRECISION * max(metric.min_change_pct, 1)
        return PrecisionPlan(
            usual if self.precision_pct in (None, math.inf) else self.precision_pct, self.max_pairs
        )


def _margin_pct(change: Change) -> float:
    if change.change_pct is None:
        return 0
    if change.low_pct is None or change.high_pct is None:
        return math.inf
    return max(change.high_pct - change.change_pct, change.change_pct - change.low_pct)


def _shown(shared: Change, own: Change) -> Change:
    """The rows share their chance of a false outcome. Each shows its own interval, unless that would claim more."""
    claims_more = own.low_pct is not None and own.high_pct is not None and own.low_pct * own.high_pct > 0
    return (
        own if own.outcome == shared.outcome and not (own.outcome == "undecided" and claims_more) else shared
    )


def _shows_nothing(row: Change, metric: Metric, plan: PrecisionPlan) -> bool:
    return abs(row.change_pct or 0) < max(metric.min_change_pct, plan.precision_pct / _USUAL_PRECISION)


def _pairs_if_moot(
    row: Change, pairs: Sequence[Pair], metric: Metric, plan: PrecisionPlan, pool: Change | None
) -> int:
    """Returns the pairs that a row is worth once another has failed the gate.

    So few prove nothing unless they all lean one way.
    """
    leanings = {
        new.value > old.value for old, new in pairs if old.value is not None and new.value is not None
    }
    if _shows_nothing(row, metric, plan) or len(leanings) > 1:
        return _PAIRS_FOR_A_GLANCE
    return FEWEST_PLANNED if pool and is_like(row, pool) else _PAIRS_FOR_A_LOOK


@dataclass
class Deciding:
    """Measures one comparison's experiments. `alpha` is each row's chance of a false worse or better.

    With `alpha_together`, a case's tests that move together are also judged as one row, at that chance.
    """

    experimenter: Experimenter
    alpha: float
    effort: Effort
    alpha_together: float = 0
    _failed: tuple[str, Point] | None = None  # the first row to fail the gate, and its experiment
    _said: dict[str, list[str]] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        return [f"{note}: {', '.join(dict.fromkeys(rows))}." for note, rows in self._said.items()]

    def rows(self, experiment: Experiment) -> dict[Point, SeriesChange]:
        rows: dict[Point, SeriesChange] = {}
        points, configured, asked = list(experiment.new.points), experiment.new.settings, Counter[Point]()
        together = together_in(experiment) if self.alpha_together else None

        def still_open(experiment: Experiment) -> list[Point]:
            first = self._look_together(together, rows) if together else ()
            for point in points.copy():
                pool = rows.get(together.point) if together and point in together.members else None
                rows[point], is_done = self._look(experiment, point, asked[point], pool)
                if is_done:
                    points.remove(point)
                    log.info("  %s %s: %s", point.label, point.metric, outcome_in_words(rows[point]))
            if wanted := [point for point in points if point in first] or points:
                log.info("%s: pair %d; open: %d", experiment.new.label, experiment.pairs_run + 1, len(points))
                plan_next_pair(experiment, wanted, configured)
                asked.update(wanted)
            return wanted

        experiment.turns.wanted = experiment.new.points  # any of them may, so the servers are built too
        self.experimenter.run(experiment, still_open)
        if together and (pool := rows.get(together.point)):
            if says_more(pool, [rows[point] for point in together.members]):
                self._said.setdefault(f"The row {pool.test!r} pools these tests", []).extend(pool.together)
            else:
                del rows[together.point]
        return rows

    def _look_together(self, together: Together, rows: dict[Point, SeriesChange]) -> Collection[Point]:
        """Adds the pool's row once it shows a change. Returns its tests if the others should wait for them.

        That is while it looks like a loss, since a failed gate spares the others most of their pairs.
        """
        experiment, point = together.experiment, together.point
        metric = self.experimenter.config.alerts.metric(together.members[0])
        method: Method = "turns" if together.tests("turns")[1:] else "processes"
        change_at = partial(together.change, method, metric)
        shown = _shown(change_at(self.alpha_together * _SHARES[method]), change_at(SAME_ALPHA))
        row = gated(
            named(shown, experiment.old, experiment.new, point), change_at, metric, self.effort.tolerance_pct
        ).replace(together=tuple(one.label for one in together.tests(method)))
        if row.outcome in ("worse", "better"):
            # Only its tests can pass, each by itself.
            rows[point] = row if row.gate == "fail" else row.replace(gate=None)
            self._note_failure(experiment, point, row)
        least = max(self.effort.plan(metric).precision_pct, self.effort.tolerance_pct or 0)
        looks_worse = row.pairs >= _PAIRS_FOR_A_GLANCE and (row.loss_pct or 0) >= least
        return together.members if looks_worse and not self._failed else ()

    def _note_failure(self, experiment: Experiment, point: Point, row: SeriesChange) -> None:
        if row.gate == "fail" and is_settled(row) and not self._failed:
            self._failed = experiment.id, point
            log.info(
                "The gate has failed, whatever the other rows show: %s %s is %s",
                row.name,
                row.metric,
                row.outcome,
            )

    def _look(
        self, experiment: Experiment, point: Point, asked: int, pool: SeriesChange | None
    ) -> tuple[SeriesChange, bool]:
        """Returns the row as it stands after so many pairs were `asked` for, and whether that is its last word."""
        metric = self.experimenter.config.alerts.metric(point)
        plan = self.effort.plan(metric)
        change_at = partial(experiment.change, point, metric, plan)
        own = change_at(SAME_ALPHA)
        shown = _shown(
            change_at(self.alpha * (_SHARES[own.method] if experiment.turns.pairs[point] else 1)), own
        )
        row = gated(
            named(shown, experiment.old, experiment.new, point), change_at, metric, self.effort.tolerance_pct
        )
        self._note_failure(experiment, point, row)
        is_spent = (row.pairs if experiment.turns.pairs[point] else asked) >= plan.most_pairs
        is_spent |= asked >= 2 * plan.most_pairs
        is_moot = self._failed not in (None, (experiment.id, point))
        _, pairs = experiment.evidence(point)
        is_cut = is_moot and row.pairs >= _pairs_if_moot(row, pairs, metric, plan, pool)
        lack = self._lack(row, own, metric, plan, is_cut=is_cut)
        if lack and not is_spent and not (lack == "precision" and self._is_hopeless(own, plan)):
            return row, False
        if lack and _margin_pct(own) > plan.precision_pct and self.effort.precision_pct != math.inf:
            self._note(
                f"Not known within {plan.precision_pct:g} points, for which --max-pairs is too low", point
            )
        elif not lack and (needs_more_runs(row) or (is_moot and row.outcome != own.outcome)):
            self._note("Cut short, since the gate had failed", point)
        if reason := experiment.turns.why_not(point, experiment.pairs[point]):
            self._note(f"Measured by processes, and not in turns ({reason})", point)
        return row, True

    def _lack(
        self, row: SeriesChange, own: Change, metric: Metric, plan: PrecisionPlan, *, is_cut: bool
    ) -> str | None:
        """Says what more pairs could still give. A row `is_cut` short once another has failed the gate."""
        if row.change_pct is None:
            return None if is_settled(row) and not needs_more_runs(row) else "an outcome"
        is_asked = self.effort.precision_pct not in (None, math.inf)
        if is_cut and not is_asked:
            return None
        if needs_more_runs(row) or (row.outcome == "undecided" and own.outcome in ("worse", "better")):
            return "an outcome"
        if self.effort.precision_pct == math.inf:
            return None if is_settled(row) else "an outcome"
        # A noisy metric's size is worth the pairs only where it may have changed.
        if _shows_nothing(row, metric, plan) and metric.min_change_pct > _USUAL_PRECISION and not is_asked:
            return None
        enough = max(plan.precision_pct, 0 if is_asked else _SHARE_OF_A_CHANGE * abs(row.change_pct))
        return "precision" if _margin_pct(own) > enough else None

    @staticmethod
    def _is_hopeless(own: Change, plan: PrecisionPlan) -> bool:
        needed = own.pairs * (_margin_pct(own) / plan.precision_pct / _SEQUENTIAL_WIDTH) ** 2
        return own.pairs >= _PAIRS_TO_EXTRAPOLATE and needed > _HOPELESS * plan.most_pairs

    def _note(self, note: str, point: Point) -> None:
        self._said.setdefault(note, []).append(f"{point.test} {point.metric}")
