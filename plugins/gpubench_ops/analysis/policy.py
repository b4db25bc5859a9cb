"""What to do about one series tonight. The nightly workflow and the benchmark both run on `next_move`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpubench_ops.analysis.history import HistoryVerdict, Shift
from gpubench_ops.analysis.paired import MAX_PAIRS_PER_NIGHT, PairedVerdict, paired_verdict
from gpubench_ops.analysis.scale import Better, Scale, median, percent_change, worse_sign
from gpubench_ops.analysis.step_evidence import bell, outlier_density
from gpubench_ops.analysis.suspicion import WORTH_MEASURING, Suspicion

Action = Literal["quiet", "measure", "wait", "alert_code", "alert_machine"]

# Nights after the code was cleared that must bear a shift out before the machine is blamed.
LATER_NIGHTS = 3
# A small step's first night is uncertain, and an old build from after it would clear the code wrongly.
_ONSET_MARGIN = 4
_CLEAR_ONSET_NOISES = 6.0
_PAIR_NOISES = 1.5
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
    - alert_code: the new build is worse than the old one on today's machine.
    - alert_machine: the series stays worse, and the old build is as slow as the new one.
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
    max_pairs: int = MAX_PAIRS_PER_NIGHT,
) -> Move:
    """`history` is `judge_history(values)`, and `pairs` are all that were run for these points, in order.

    `alerted_index` is the point on whose night this series last alerted: what began by then is not raised
    again. `max_pairs` is tonight's limit; pass 0 once the GPU time is spent.
    """
    case = _Case(values, history, [p for p in pairs if p.new_index > alerted_index], better, alerted_index)
    shift = history.shift
    if shift and shift.worse and shift.level_index > alerted_index and case.stepped_worse(shift):
        move = case.pursue_shift(shift, min_change_pct, alpha)
    else:
        move = case.pursue_suspect(min_change_pct, alpha)
    if move.action == "measure" and sum(pair.new_index == case.tonight for pair in pairs) >= max_pairs:
        return Move("wait", move.first_index, move.good_index, move.paired)
    return move


@dataclass(frozen=True)
class _Case:
    values: Sequence[float]
    history: HistoryVerdict
    pairs: list[Pair]
    better: Better
    alerted_index: int

    @property
    def tonight(self) -> int:
        return len(self.values) - 1

    def stepped_worse(self, shift: Shift) -> bool:
        """False for the partial recovery of a regression that has already alerted."""
        if shift.first_index > self.alerted_index:
            return True
        before = median(np.array(self.values[shift.first_index : shift.level_index][-5:]))
        return worse_sign(self.better) * (shift.level - before) > 0

    def pursue_shift(self, shift: Shift, min_change_pct: float, alpha: float) -> Move:
        first, old = shift.first_index, shift.baseline
        if first <= self.alerted_index:
            first, old = shift.level_index, median(np.array(self.values[first : shift.level_index][-5:]))
        size_pct = abs(percent_change(old, shift.level))
        good, pairs = self._spanning(first, size_pct)
        verdict = self._judge(pairs, min_change_pct, alpha)
        if verdict.outcome == "worse":
            return Move("alert_code", first, good, verdict)
        if not self._clears_code(pairs, max(size_pct * 0.6, min_change_pct)):
            return Move("measure", first, good, verdict)
        later = self.values[max(pairs[-1].new_index, first + 1) + 1 :]
        borne_out = len(later) >= LATER_NIGHTS and all(
            worse_sign(self.better) * (value - (old + shift.level) / 2) > 0 for value in later[-LATER_NIGHTS:]
        )
        return Move("alert_machine" if borne_out else "wait", first, good, verdict)

    def pursue_suspect(self, min_change_pct: float, alpha: float) -> Move:
        suspect, suspicion = self.history.suspect, self.history.suspicion
        if suspect is None or suspicion is None or suspect.first_index <= self.alerted_index:
            return Move("quiet")
        good, pairs = self._spanning(suspect.first_index, abs(suspect.change_pct))
        if self._log_odds(suspicion) <= WORTH_MEASURING:
            return Move("quiet")
        verdict = self._judge(pairs, min_change_pct, alpha) if len(pairs) >= _FEWEST_PAIRS else None
        if verdict and verdict.outcome != "undecided":
            action: Action = "alert_code" if verdict.outcome == "worse" else "quiet"
            return Move(action, suspect.first_index, good, verdict)
        return Move("measure", suspect.first_index, good, verdict)

    def _spanning(self, first: int, size_pct: float) -> tuple[int, list[Pair]]:
        """The last good point for a change at `first`, and the pairs already run across that change."""
        pairs = [pair for pair in self.pairs if pair.old_index < first <= pair.new_index]
        if pairs and pairs[-1].new_index == self.tonight:
            return pairs[-1].old_index, pairs
        margin = 0 if size_pct > _CLEAR_ONSET_NOISES * self.history.noise_pct else _ONSET_MARGIN
        shift = self.history.shift
        earliest = shift.level_index if shift and shift.level_index < first else 0
        return max(first - 1 - margin, earliest, self.alerted_index), pairs

    def _judge(self, pairs: list[Pair], min_change_pct: float, alpha: float) -> PairedVerdict:
        values = [(pair.old, pair.new) for pair in pairs]
        return paired_verdict(values, better=self.better, min_change_pct=min_change_pct, alpha=alpha)

    def _clears_code(self, pairs: list[Pair], margin_pct: float) -> bool:
        verdict = self._judge(pairs, math.inf, 0.05)
        if verdict.low_pct is None or verdict.high_pct is None or len(pairs) < _FEWEST_PAIRS:
            return False
        rise_is_worse = (self.better == "lower") == (pairs[0].old >= 0)
        return (verdict.high_pct if rise_is_worse else -verdict.low_pct) < margin_pct

    def _log_odds(self, suspicion: Suspicion) -> float:
        """The best explanation's odds once the pairs that span its onset have had their say."""
        recent = [pair for pair in self.pairs if pair.new_index >= suspicion.onsets[-1]]
        if not recent:
            return float(suspicion.log_odds.max())
        both = np.array([(pair.old, pair.new) for pair in recent])
        scaled = Scale.of(np.concatenate([self.values, both.ravel()])).forward(both)
        noises = np.maximum(_PAIR_NOISES * suspicion.noise, suspicion.sizes / 5)[:, None]
        scores = worse_sign(self.better) * (scaled[:, 1] - scaled[:, 0]) / noises
        stray = outlier_density(scores)
        by_pair = np.log((bell(scores - suspicion.sizes[:, None] / noises) + stray) / (bell(scores) + stray))
        spans = np.array([[p.old_index < onset <= p.new_index for onset in suspicion.onsets] for p in recent])
        return float((suspicion.log_odds + by_pair @ spans).max())
