"""Decides what to do about one series tonight. The product and its benchmark both call `next_move`."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpubench_ops.analysis.history import HistoryVerdict
from gpubench_ops.analysis.paired import MAX_PAIRS_PER_NIGHT, PairedVerdict, paired_verdict
from gpubench_ops.analysis.scale import Better, Scale, median, percent_change, worse_sign
from gpubench_ops.analysis.suspicion import StepOdds, step_log_odds

Action = Literal["quiet", "measure", "wait", "alert_code", "alert_machine"]

# All of these are tuned, on benchmarks/detection_confirmed.py.
# Once the code is cleared, this many more points must stay bad before the machine is blamed.
LATER_NIGHTS = 3
# A step of this many standard deviations leaves no doubt about where it began.
_OBVIOUS_STEP = 6.0
# A smaller one may begin this many points off, and an old build from after it would clear the code wrongly.
_ONSET_MARGIN = 4
# A pair's noise, in units of the nightly points' noise.
_PAIR_NOISE = 1.5
_FEWEST_PAIRS = 3


@dataclass(frozen=True)
class Pair:
    """Two adjacent processes: the builds of the series' points `old_index` and `new_index`."""

    old_index: int
    new_index: int
    old: float
    new: float


@dataclass(frozen=True)
class Move:
    """What comes next.

    - quiet: nothing to pursue.
    - measure: run one more pair, the build of point `good_index` against tonight's, and ask again.
    - wait: suspected but not to be delivered: tonight's pairs are spent, or later nights must agree.
    - alert_code: the new build is worse than the old one on today's machine. Bisect from `good_index`.
    - alert_machine: the series is worse, and the old build is as slow as the new one.
    """

    action: Action
    first_index: int | None = None
    good_index: int | None = None
    paired: PairedVerdict | None = None


def next_move(
    values: Sequence[float],
    history: HistoryVerdict,
    pairs: Sequence[Pair],
    *,
    better: Better,
    min_change_pct: float,
    alpha: float,
    alerted_index: int = -1,
    upgrades: Collection[int] = (),
    max_pairs: int = MAX_PAIRS_PER_NIGHT,
) -> Move:
    """Decides whether to measure another pair, wait, alert or do nothing.

    `history` is `judge_history(values)`, and `pairs` are all that were run for these points, in order.
    `alerted_index` is the point on whose night this series last alerted: what began by then is not raised
    again. `upgrades` are the points whose fingerprint changed in more than the build: a step there need not
    wait for later nights. `max_pairs` is tonight's limit; pass 0 once the GPU time is spent.
    """
    fresh = [pair for pair in pairs if pair.new_index > alerted_index]
    evidence = _Evidence(values, history, fresh, better, min_change_pct, alpha, alerted_index, upgrades)
    step = evidence.unalerted_shift() or evidence.step_at_upgrade()
    move = evidence.explain(*step) if step else Move("quiet")
    if move.action in ("quiet", "wait") and (newer := evidence.pursue_suspect()).action != "quiet":
        move = newer
    if move.action == "measure" and sum(pair.new_index == evidence.tonight for pair in pairs) >= max_pairs:
        return replace(move, action="wait")
    return move


@dataclass(frozen=True)
class _Evidence:
    """One series' history, and the pairs that were run since its last alert."""

    values: Sequence[float]
    history: HistoryVerdict
    pairs: list[Pair]
    better: Better
    min_change_pct: float
    alpha: float
    alerted_index: int
    upgrades: Collection[int]

    @property
    def tonight(self) -> int:
        return len(self.values) - 1

    def unalerted_shift(self) -> tuple[int, float, float] | None:
        """Returns the first index, old level and new level of a lasting step that has had no alert."""
        shift, alerted = self.history.shift, self.alerted_index
        if shift is None or not shift.worse or shift.level_index <= alerted:
            return None
        if shift.first_index > alerted:
            # Pairs find a small step before the history does, which may then place it a little late.
            same_step = alerted >= 0 and shift.first_index <= alerted + 2 * _ONSET_MARGIN
            halfway = shift.baseline / 2 + shift.level / 2
            stayed_bad = all(self._is_worse(v, halfway) for v in self.values[alerted : shift.first_index])
            if same_step and (stayed_bad or not self._is_obvious(shift.baseline, shift.level)):
                return None
            return shift.first_index, shift.baseline, shift.level
        old = median(np.array(self.values[shift.first_index : shift.level_index][-10:]))
        further = self._is_worse(shift.level, old)
        if further and abs(percent_change(old, shift.level)) >= self.min_change_pct:
            return shift.level_index, old, shift.level
        return None

    def step_at_upgrade(self) -> tuple[int, float, float] | None:
        """Returns the same for an obvious suspect that began on the night of an upgrade."""
        suspect = self.history.suspect
        if suspect and suspect.first_index in self.upgrades and suspect.first_index > self.alerted_index:
            level = median(np.array(self.values[suspect.first_index :]))
            if self._is_obvious(suspect.baseline, level):
                return suspect.first_index, suspect.baseline, level
        return None

    def explain(self, first: int, old: float, new: float) -> Move:
        """Measures until the code is blamed or cleared, then waits for proof that the machine is slower."""
        obvious, step_pct = self._is_obvious(old, new), abs(percent_change(old, new))
        pairs = self._spanning(first)
        move = self._measure(first, pairs, obvious)
        nights = sorted({pair.new_index for pair in pairs})
        rounds = ([pair for pair in pairs if pair.new_index <= night] for night in nights)
        clearing = next((so_far for so_far in rounds if self._clears_code(so_far, step_pct)), None)
        if clearing is None:
            return move
        halfway = old / 2 + new / 2
        if first in self.upgrades and self._is_worse(median(np.array([p.old for p in clearing])), halfway):
            return replace(move, action="alert_machine")

        due = max(clearing[-1].new_index, first + 1) + LATER_NIGHTS
        if self.tonight < due or not all(self._is_worse(v, halfway) for v in self.values[-LATER_NIGHTS:]):
            return replace(move, action="wait")
        # The first pairs may have cleared a bad night that a real code step then followed.
        again = [pair for pair in pairs if pair.new_index >= due]
        move = self._measure(first, again, obvious)
        cleared = move.action == "measure" and self._clears_code(again, step_pct)
        return replace(move, action="alert_machine") if cleared else move

    def pursue_suspect(self) -> Move:
        """Asks for pairs while a step in the code stays likely. Giving up does not clear the code."""
        odds, suspect = self.history.odds, self.history.suspect
        if odds is None:
            return Move("quiet")
        recent = [pair for pair in self.pairs if pair.new_index >= odds.onsets[-1]]
        if not (suspect or recent) or (recent and self._score(odds, recent) <= 0):
            return Move("quiet")
        # With no suspect tonight, it is an earlier night's pairs that keep the question open.
        first = suspect.first_index if suspect else min(odds.likeliest_onset, recent[-1].new_index)
        if first <= self.alerted_index:
            return Move("quiet")
        obvious = self._is_obvious(suspect.baseline, self.values[-1]) if suspect else False
        move = self._measure(first, self._spanning(first), obvious)
        return Move("quiet") if move.paired and move.paired.outcome in ("same", "better") else move

    def _spanning(self, first: int) -> list[Pair]:
        return [pair for pair in self.pairs if pair.old_index < first <= pair.new_index]

    def _measure(self, first: int, pairs: list[Pair], obvious: bool) -> Move:
        """Judges the pairs that span a step at `first`. Only a night with pairs of its own blames code."""
        paired = self._judge(pairs, self.min_change_pct, self.alpha) if len(pairs) >= _FEWEST_PAIRS else None
        if pairs and pairs[-1].new_index == self.tonight:
            if paired and paired.outcome == "worse":
                return Move("alert_code", first, min(pair.old_index for pair in pairs), paired)
            return Move("measure", first, pairs[-1].old_index, paired)
        earliest = max((start for start in self.history.level_starts if start < first), default=0)
        good = max(first - 1 - (0 if obvious else _ONSET_MARGIN), earliest, self.alerted_index)
        return Move("measure", first, good, paired)

    def _judge(self, pairs: list[Pair], min_change_pct: float, alpha: float) -> PairedVerdict:
        values = [(pair.old, pair.new) for pair in pairs]
        return paired_verdict(values, better=self.better, min_change_pct=min_change_pct, alpha=alpha)

    def _clears_code(self, pairs: list[Pair], step_pct: float) -> bool:
        """Tests whether the pairs rule out that the build brought even 60% of the step."""
        paired = self._judge(pairs, math.inf, 0.05)
        if paired.low_pct is None or paired.high_pct is None or len(pairs) < _FEWEST_PAIRS:
            return False
        rise_is_worse = (self.better == "lower") == (pairs[0].old >= 0)
        return (paired.high_pct if rise_is_worse else -paired.low_pct) < 0.6 * step_pct

    def _score(self, odds: StepOdds, pairs: list[Pair]) -> float:
        """Returns the log odds of a step, updated with each pair for the onsets that it spans."""
        both = np.array([(pair.old, pair.new) for pair in pairs])
        scaled = Scale.of(np.concatenate([self.values, both.ravel()])).forward(both)
        noises = np.maximum(_PAIR_NOISE * odds.noise, odds.sizes / 3)[:, None]
        scores = worse_sign(self.better) * (scaled[:, 1] - scaled[:, 0]) / noises
        spans = np.array([[p.old_index < onset <= p.new_index for onset in odds.onsets] for p in pairs])
        from_pairs = step_log_odds(scores, odds.sizes[:, None] / noises) @ spans
        if pairs[-1].new_index == self.tonight:
            # More of tonight's pairs can say nothing about an onset that they do not span.
            from_pairs[:, ~spans[-1]] = -np.inf
        return odds.score(from_pairs)

    def _is_obvious(self, old: float, new: float) -> bool:
        noise_pct = 100 * self.history.odds.noise if self.history.odds else self.history.noise_pct
        return abs(percent_change(old, new)) > _OBVIOUS_STEP * noise_pct

    def _is_worse(self, value: float, than: float) -> bool:
        return worse_sign(self.better) * (value - than) > 0
