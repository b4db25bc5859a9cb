"""Whether one host is slower than others of the same hardware, on one test."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.noise import Noise, latest_level, night_noise
from gpubench_ops.analysis.scale import log_ratio, worse_sign
from gpubench_ops.records import Metric
from gpubench_ops.records.change import Change, Observation
from gpubench_ops.records.commits import SHORTEST_COMMIT, is_commit
from gpubench_ops.records.history import LONGEST_TURN, Night

# Sound chips of one model differ by a few percent. A single other host may be the odd one itself, so it needs more.
GAP_PCT, GAP_TO_ONE_PCT = 5.0, 10.0
_FEWEST_NIGHTS, _MOST_NIGHTS = 3, 10
_ALPHA = 0.001  # the question is asked again of every series, every night
# Two values are compared only if these agree. Whatever else differs may be why.
_SAME_WORK = ("build_options", "model_hash", "llama_settings")


def like_key(fields: Mapping[str, str], *, on_gpu: bool) -> Hashable | None:
    """Returns what two values must share to be compared, or None if their hardware or build is not known."""
    hardware, build = fields.get("gpu_name" if on_gpu else "cpu"), fields.get("build")
    if not (hardware and build):
        return None
    return hardware, build[:SHORTEST_COMMIT] if is_commit(build) else build, *map(fields.get, _SAME_WORK)


class Loss(NamedTuple):
    """What a regression alert says of a series."""

    start: date
    end: date | None
    change_pct: float


@dataclass
class HostHistory:
    """One host's recent nights of a test, oldest first, each with its `like_key`."""

    host: str
    metric: Metric
    nights: Sequence[tuple[Night, Hashable]]
    losses: Sequence[Loss] = ()

    @cached_property
    def noise(self) -> Noise:
        return night_noise([Observation(one.value, one.night) for one, _ in self.nights], self.metric)

    def told(self, night: date) -> float:
        """Returns the logarithm of the factor by which its regression alerts say that it was slower."""
        standing = (loss for loss in self.losses if loss.start <= night < (loss.end or date.max))
        return sum(abs(log_ratio(100, 100 + loss.change_pct)) for loss in standing)


class Matched(NamedTuple):
    own: Night
    other: Night
    theirs: float
    ours: float
    untold: float  # `ours`, without what our regression alerts explain of the gap


class Gap:
    """One host against another, on the nights that did the same work."""

    def __init__(self, own: HostHistory, other: HostHistory) -> None:
        self.own, self.other, self._sign = own, other, worse_sign(own.metric.better)
        waiting = defaultdict(list)
        for night, key in other.nights:
            waiting[key].append(night)
        self.pairs: list[Matched] = []
        for night, key in reversed(own.nights):
            near = [one for one in waiting[key] if abs(one.night - night.night) <= LONGEST_TURN]
            if near and night.value and (partner := near[-1]).value:
                waiting[key].remove(partner)
                told = max(own.told(night.night) - other.told(partner.night), 0)
                untold = night.value * math.exp(-self._sign * told)
                self.pairs.append(Matched(night, partner, partner.value, night.value, untold))
        self.pairs.reverse()

    def _loss_pct(self, theirs: float, ours: float) -> float:
        return self._sign * 100 * (ours / theirs - 1)

    @property
    def latest_pct(self) -> float:
        return statistics.median(self._loss_pct(p.theirs, p.untold) for p in self.pairs[-_FEWEST_NIGHTS:])

    @property
    def is_up_to_date(self) -> bool:
        """Whether its latest night, or the one before, has a partner. Since then, it may have been fixed."""
        return self.pairs[-1].own in [night for night, _ in self.own.nights[-2:]]

    def slow_nights(self, beyond_pct: float) -> list[Matched]:
        """Returns the latest pairs, as far back as each shows such a loss."""
        slow = takewhile(lambda p: self._loss_pct(p.theirs, p.untold) > beyond_pct, reversed(self.pairs))
        return list(slow)[::-1]

    def nights_at_its_level(self) -> int:
        ratios = [Observation(pair.untold / pair.theirs, pair.own.night) for pair in self.pairs]
        return latest_level(ratios, Noise(math.hypot(self.own.noise.deviation, self.other.noise.deviation)))

    def change(self, count: int, alpha: float = ALPHA, *, whole: bool = False) -> Change:
        """Compares the latest pairs. With `whole`, what regression alerts have told stays in."""
        pairs = self.pairs[-count:]
        theirs = [Observation(pair.theirs, pair.other.night) for pair in pairs]
        ours = [Observation(pair.ours if whole else pair.untold, pair.own.night) for pair in pairs]
        noise = self.other.noise, self.own.noise
        return change_between(theirs, ours, self.own.metric, "matched pairs", alpha=alpha, noise=noise)

    def _bounds(self, count: int, alpha: float, *, whole: bool = False) -> list[float]:
        change = self.change(count, alpha, whole=whole)
        if change.low_pct is None or change.high_pct is None:
            return [-math.inf, math.inf]
        return sorted((self._sign * change.low_pct, self._sign * change.high_pct))

    def is_beyond(self, pct: float) -> bool:
        return len(self.slow_nights(pct)) >= _FEWEST_NIGHTS and any(
            self._bounds(count, _ALPHA / self.own.metric.family)[0] > pct
            for count in (_FEWEST_NIGHTS, _MOST_NIGHTS)
        )

    def is_within(self, pct: float, *, whole: bool = False) -> bool:
        is_likely = len(self.pairs) >= _FEWEST_NIGHTS and self.latest_pct < pct
        return is_likely and any(
            self._bounds(count, ALPHA, whole=whole)[1] < pct for count in (_FEWEST_NIGHTS, _MOST_NIGHTS)
        )

    def caught_up(self, pct: float) -> date | None:
        """Returns the night on which a gap closed, if this host gained, and it was not the other one that lost."""
        slow = [at for at, p in enumerate(self.pairs) if self._loss_pct(p.theirs, p.ours) > pct]
        if not (slow and self.pairs[slow[-1] + 1 :] and self.is_within(pct, whole=True)):
            return None
        before, after = (
            (statistics.median(p.ours for p in some), statistics.median(p.theirs for p in some))
            for some in ([self.pairs[at] for at in slow[-_FEWEST_NIGHTS:]], self.pairs[-_FEWEST_NIGHTS:])
        )
        has_gained = -self._loss_pct(before[0], after[0]) > self._loss_pct(before[1], after[1])
        return self.pairs[slow[-1] + 1].own.night if has_gained else None


class Lag(NamedTuple):
    change: Change  # against the middle one of the other hosts
    nights: Sequence[Matched]  # those running on which it was slower than that one
    last_good: Night | None
    ahead: Sequence[Gap]
    hosts: int  # how many others it was compared with


class HostStanding:
    """One host against the other hosts. Each host has one vote, however many GPUs it has."""

    def __init__(self, own: HostHistory, histories: Sequence[HostHistory], tonight: date) -> None:
        self._least_pct = max(GAP_PCT, own.metric.min_change_pct)
        by_host = defaultdict(list)
        for gap in (Gap(own, other) for other in histories if other.host != own.host):
            # One whose third night is yet to come has its vote already, or the first to finish would decide.
            if gap.pairs and tonight - gap.pairs[-1].own.night <= LONGEST_TURN:
                by_host[gap.other.host].append(gap)
        self.gaps = [_middle(gaps) for gaps in by_host.values()]

    def _most(self, holds: Callable[[Gap], bool]) -> list[Gap]:
        some = [gap for gap in self.gaps if holds(gap)]
        return some if 2 * len(some) > len(self.gaps) else []

    def lag(self, accepted_pct: float = 0) -> Lag | None:
        """Returns how far it is proven to be behind most of the others, beyond what was accepted."""
        least = max(self._least_pct + accepted_pct, GAP_TO_ONE_PCT * (len(self.gaps) == 1))
        if not (ahead := self._most(lambda gap: gap.is_up_to_date and gap.is_beyond(least))):
            return None
        gap = _middle(ahead)
        nights = max(gap.slow_nights(gap.latest_pct / 2), gap.pairs[-_FEWEST_NIGHTS:], key=len)
        earlier = gap.pairs[: len(gap.pairs) - len(nights)]
        change = gap.change(max(gap.nights_at_its_level(), _FEWEST_NIGHTS))
        return Lag(change, nights, earlier[-1].own if earlier else None, ahead, len(self.gaps))

    def is_level(self) -> bool:
        return bool(self._most(lambda gap: gap.is_within(self._least_pct)))

    def caught_up(self) -> date | None:
        return min(filter(None, (gap.caught_up(self._least_pct) for gap in self.gaps)), default=None)


def _middle(gaps: Sequence[Gap]) -> Gap:
    return sorted(gaps, key=lambda gap: gap.latest_pct)[(len(gaps) - 1) // 2]
