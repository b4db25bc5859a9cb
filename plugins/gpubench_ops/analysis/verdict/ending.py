"""Is it over? Each regression of the code is put to the machine again when the series gains or the machine changes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import NamedTuple

from gpubench_ops.analysis.scale import percent_change
from gpubench_ops.analysis.sequential import log_odds
from gpubench_ops.analysis.verdict.acceptance import with_acceptance
from gpubench_ops.analysis.verdict.evidence import Changes
from gpubench_ops.analysis.verdict.findings import Ending, Finding, Gain, Request, Resolution
from gpubench_ops.analysis.verdict.lasting import ALWAYS_SOUGHT
from gpubench_ops.analysis.verdict.moves import Code, Lift
from gpubench_ops.analysis.verdict.search import Span
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import SMALLEST_GAP, Trial
from gpubench_ops.records.commits import short

# A loss is gone, or not, at these log odds. So one as large as the tolerance is called gone one time in 3,000.
# It stays gone down to the second, so that excluding some other result does not open it again.
_GONE, _STILL_GONE = 8, 5
# The tolerance is twice the minimum change, or this share of one pair's noise, which takes about 30 pairs.
_TOLERANCE_DEVIATIONS = 0.7
# An old build that is far slower than the new one may have met a slow mode, which so many pairs would show.
_PAIRS_FOR_A_MODE = 8
_PAIRS_TO_SUBTRACT = 12  # at most; they halve the error of the fewest that prove a loss
_OTHER_SIZE = 3  # standard errors by which a loss must differ from its last measure
_TOLERANCE_SCATTERS = 4  # two builds that differ for no reason are further apart one time in 400


@dataclass(eq=False)
class Shortfall:
    """A step for the worse."""

    span: Span
    finding: Finding
    under: "Sequence[Shortfall]"  # those that stood when it came
    cost: Trial  # the latest measure of it
    gains: list[Trial] = field(default_factory=list)  # since then, that may be its own
    unasked: float = 0  # the size of the gains since then that were never put to it

    @property
    def least_left(self) -> float:
        return max(self.cost.size - self.unasked, 0)

    @property
    def is_given_back(self) -> bool:
        error = math.hypot(self.cost.error, *(gain.error for gain in self.gains))
        left = self.cost.size + sum(gain.size for gain in self.gains)
        return left < max(2 * self.cost.min_change, _OTHER_SIZE * error)


class Rise(NamedTuple):
    """A step for the better, its first night, and the night whose build showed it."""

    span: Span
    first: int
    end: int
    is_last: bool  # no loss came between it and that build


class _Undecided(Exception):
    """More pairs are needed, or a revert."""

    def __init__(self, request: Request) -> None:
        self.request = request


def _name(span: Span) -> str:
    if span.is_culprit:
        return f"commit {short(span.new.commit)} ({span.new.subject})"
    return f"a commit in {short(span.old.commit)}..{short(span.new.commit)}"


def _upgrade(changed: Changes) -> str:
    names = changed.keys() & {"driver", "kernel"} or changed.keys() - {"build"}
    return " and ".join(f"{name} {short(changed[name][1])}" for name in sorted(names)) or "a new machine"


@dataclass
class Endings:
    """Follows a series' regressions through its gains and machines, in order."""

    code: Code
    losses: list[Shortfall] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    lifted: list[Lift] = field(default_factory=list)
    given_back: dict[int, float] = field(default_factory=dict)  # of the regressions, by each night's gains
    _steps: list[tuple[Span, float]] = field(default_factory=list)  # the code's, and what machines lifted
    _followed: int = 0  # the last night whose machine has been asked

    @property
    def timeline(self) -> Timeline:
        return self.code.timeline

    @property
    def _luck(self) -> float:
        """How far two builds may differ for no reason, as far as was known by then."""
        return _TOLERANCE_SCATTERS * self.code.scatter(self._followed).spread

    @property
    def standing(self) -> list[Shortfall]:
        return [loss for loss in self.losses if not loss.finding.ending]

    @property
    def open(self) -> list[Shortfall]:
        return [loss for loss in self.standing if not loss.finding.acceptance]

    def add(self, span: Span, finding: Finding) -> Shortfall:
        self._steps.append((span, span.trial.size))
        self.losses.append(Shortfall(span, finding, self.standing, span.trial))
        return self.losses[-1]

    def follow_machines(self, until: int) -> None:
        """On each new machine, pairs every culprit with its parent again; an accepted one only if the series gained."""
        timeline = self.timeline
        for index in filter(timeline.is_new_machine, range(self._followed + 1, until + 1)):
            self._followed = index
            machine, night = timeline.machines[index], timeline.nights[index].night
            for loss in self.standing:
                if loss.span.trial.pairs and loss.span.trial.pairs[0].night > night:
                    continue  # it was proven since
                try:
                    self._asks_the_machine(loss, index)
                except _Undecided as undecided:
                    matters = not loss.finding.acceptance or timeline.has_gained(index, loss.cost.size)
                    if matters and machine == timeline.machine_now == timeline.machines[-1]:
                        self.requests.append(undecided.request)
        self._followed = max(self._followed, until)

    def _asks_the_machine(self, loss: Shortfall, index: int) -> None:
        timeline = self.timeline
        trial = timeline.trials.of(loss.span.old.build, loss.span.new.build, timeline.machines[index])
        is_gone, first = self._is_gone(trial, loss), timeline.index(loss.finding.first_bad.night)
        # A range's old end may have been slowed instead, for any commit that it lacks.
        is_in_doubt = trial.size < -ALWAYS_SOUGHT or timeline.is_as_slow(first, index, _size(loss))
        if is_gone and (loss.span.is_culprit or not is_in_doubt):
            how = f"by {_upgrade(timeline.changes(index))}, where the commit costs nothing"
            self._end([loss], index, "fixed", how)
            self._steps.append((loss.span, -loss.cost.size))
            self.lifted.append(Lift(first, index, loss.cost))
        elif is_gone is False and trial.size < loss.cost.size and not (loss.gains or loss.finding.acceptance):
            self._measured(loss, trial)

    def follow_rise(self, rise: Rise, *, ask: bool) -> None:
        """Works out which regressions a gain has ended. Only the latest gain is worth more pairs.

        An accepted loss is worth them on a new machine, whose own loss may hide behind that one's end.
        """
        before, asked = self.standing, len(self.requests)
        is_felt = self.code.is_felt(rise.first, -rise.span.trial.size)
        ask = ask and (bool(self.open) or self.timeline.is_new_machine(rise.first))
        left_before = sum(loss.least_left for loss in before)
        self._steps.append((rise.span, rise.span.trial.size * is_felt))
        untold, unasked = self._asks_the_culprits(rise)
        wanted = list(unasked.values())
        for loss in untold if is_felt else ():
            is_anothers = rise.span.is_culprit and loss.span.is_culprit and rise.span.new.is_a_revert
            loss.gains += [rise.span.trial] * (not is_anothers)
        try:
            standing = self._asks_the_baseline(untold, rise) if is_felt and self.open and not wanted else None
        except _Undecided as undecided:
            wanted.append(undecided.request)
        self.requests = self.requests + wanted if ask else self.requests[:asked]
        if self.open and not wanted and before == self.standing:
            self._note_gain(rise, standing, is_felt=is_felt)
        given_back = max(left_before - sum(loss.least_left for loss in self.standing), 0)
        self.given_back[rise.first] = self.given_back.get(rise.first, 0) + given_back
        for loss in unasked:
            loss.unasked -= rise.span.trial.size

    def _asks_the_culprits(self, rise: Rise) -> tuple[list[Shortfall], dict[Shortfall, Request]]:
        """Returns the regressions whose culprits cannot tell, and what others need before they can."""
        untold, wanted, spent = list[Shortfall](), dict[Shortfall, Request](), 0.0
        luck = self._luck if len(self.standing) > 1 else 0
        # Two builds' luck could hide half of these, so each also needs a gain that no other loss has used up.
        small = {loss for loss in self.standing if loss.cost.size / 2 < luck}
        for loss in sorted(self.standing, key=lambda loss: loss in small):
            is_spent = spent and -rise.span.trial.size - spent < loss.cost.size / 2
            try:
                if (is_spent and loss in small) or not self._asks_the_culprit(loss, rise):
                    untold.append(loss)
            except _Undecided as undecided:
                wanted[loss] = undecided.request
            spent += loss.cost.size * bool(loss.finding.ending)
        return untold, wanted

    def _asks_the_culprit(self, loss: Shortfall, rise: Rise) -> bool:
        """Ends a regression whose revert gains nothing, or that a commit reverts. False if neither can tell."""
        timeline, culprit, tonight = self.timeline, loss.span.new, str(self.timeline.builds[rise.end])
        if not loss.span.is_culprit:
            return False
        if (culprit.commit, tonight) not in timeline.evidence.reverts:
            raise _Undecided(Request("revert", culprit.commit, tonight))
        by, build = f"by {_name(rise.span)}", short(tonight)
        reverted = timeline.evidence.reverts[culprit.commit, tonight]
        trial = timeline.trials.of(reverted or "", tonight)
        if reverted == tonight:
            self._end([loss], rise.first, "fixed", f"{by}: its change is no longer in {build}")
        elif (is_gone := self._is_gone(trial, loss) if reverted else None) is True:
            self._end(
                [loss], rise.first, "fixed", f"{by}: reverting the commit at fault on {build} gains nothing"
            )
        elif is_gone is False:
            given_back = percent_change(trial.change.new or 0, trial.change.old or 0)
            self._measured(loss, trial, revert_pct=abs(given_back))
        elif rise.span.is_culprit and rise.span.new.reverts(culprit):
            self._end([loss], rise.first, "fixed", f"{by}, which gains against its parent")
        else:
            loss.finding = replace(loss.finding, revert_pct=None)
            return False
        return True

    def _baseline(self) -> Shortfall:
        """Returns the loss that the series' baseline is the parent of: losses that overlap share the oldest's."""
        first = self.open[0]
        while earlier := next((loss for loss in first.under if loss.finding.ending), None):
            first = earlier
        return first

    def _asks_the_baseline(self, untold: Sequence[Shortfall], rise: Rise) -> Trial:
        """Ends these regressions if the series is at its baseline again, less what is accepted."""
        first, timeline = self._baseline(), self.timeline
        accepted = [loss for loss in self.standing if loss.finding.acceptance]
        since = list[Trial]()  # what the accepted losses have added to the baseline, or given back
        for loss in accepted:
            if self.losses.index(loss) > self.losses.index(first):
                since.append(self._known_well(loss.cost) if untold else loss.cost)
            elif loss.cost is not loss.span.trial:
                since += [loss.cost, timeline.trials.of(loss.span.new.build, loss.span.old.build)]
        since += self._reverts_of_others(first)
        build = str(timeline.builds[rise.end]) if rise.is_last else rise.span.new.build
        trial, smallest = timeline.trials.of(first.span.old.build, build), min(self.open, key=_size)
        is_back = self._is_gone(trial, smallest, since)
        # With an accepted loss in play, a series that is better than expected may have lost only that one.
        is_better = trial.size - sum(one.size for one in since) <= -_size(smallest) / 3
        is_back = is_back and not (accepted and is_better)
        if not is_back and accepted and untold:
            oldest = min(first, accepted[0], key=self.losses.index)
            is_back = self._is_gone(timeline.trials.of(oldest.span.old.build, build), smallest)
        if is_back and (trial.machine == first.span.trial.machine or self._adds_up(first, smallest, since)):
            how = f"with {_name(rise.span)}: it is at its baseline again, but the cause was not shown to be fixed"
            # Unless the series is just where it was, the gain may have been that of another loss.
            is_level = not (accepted or is_better)
            ended = [loss for loss in untold if not loss.finding.acceptance]
            self._end(
                [loss for loss in ended if is_level or loss.is_given_back], rise.first, "recovered", how
            )
        return trial

    def _reverts_of_others(self, first: Shortfall) -> list[Trial]:
        """Returns the gains since a loss that undo another series' culprit, which hid here behind some other gain."""
        known = self.timeline.evidence.reverts_of_culprits
        return [
            span.trial
            for span, size in self._steps_since(first)
            if size < 0
            and span.is_culprit
            and span.new.commit in known
            and all(loss.span.is_culprit and not span.new.reverts(loss.span.new) for loss in self.losses)
        ]

    def _steps_since(self, first: Shortfall) -> list[tuple[Span, float]]:
        return list(dropwhile(lambda step: step[0] is not first.span, self._steps))

    def _known_well(self, cost: Trial) -> Trial:
        """Measures an accepted loss again. What is left of another could hide in its error."""
        now = self.timeline.trials.of(cost.old, cost.new, self.timeline.machine_now)
        if len(now.pairs) < _PAIRS_TO_SUBTRACT and now.error > now.min_change / 2 and not now.is_spent:
            self.requests.append(Request("retest", now.old, now.new, 2))
        return now if now.direction and now.error < cost.error else cost

    def _adds_up(self, first: Shortfall, smallest: Shortfall, accepted: Sequence[Trial]) -> bool:
        """Tells whether the steps since a loss cancel. A new machine may have slowed the baseline build itself."""
        since = self._steps_since(first)
        left = sum(size for _, size in since) - sum(one.size for one in accepted)
        error = math.hypot(*(span.trial.error for span, _ in since))
        return left < max(min(_size(smallest) / 4, ALWAYS_SOUGHT), 3 * error)

    def _is_gone(self, trial: Trial, loss: Shortfall, accepted: Sequence[Trial] = ()) -> bool | None:
        """Says whether two builds differ by no more than these accepted steps. None if they cannot be measured."""
        if trial.old == trial.new:
            return True
        allowed, doubt = sum(one.size for one in accepted), math.hypot(*(one.error for one in accepted))
        noise = max(_TOLERANCE_DEVIATIONS * trial.deviation, self._luck)
        tolerance = min(max(2 * trial.min_change, noise) + 2 * doubt, _size(loss))
        left = [one - allowed for one in trial.differences]
        odds = log_odds(left, tolerance, trial.deviation)
        # The pairs of an earlier machine get no more.
        is_final = trial.is_spent or (trial.direction and trial.machine != self.timeline.machine_now)
        fewest = _PAIRS_FOR_A_MODE if min(left, default=0) < -SMALLEST_GAP and not is_final else 2
        if len(left) >= fewest and (
            is_final or odds <= -_GONE or (odds >= _GONE and (trial.direction or accepted))
        ):
            return odds < 0
        if trial.step and not left:
            return False
        if is_final:
            return None
        times = 2 if accepted else trial.lacking(tolerance, _GONE)
        request = Request("retest", trial.old, trial.new, times)
        if len(left) < fewest or odds > -_STILL_GONE:
            raise _Undecided(request)
        self.requests += [request] * (
            self._followed == self.timeline.last and trial.machine == self.timeline.machine_now
        )
        return True

    def _measured(self, loss: Shortfall, cost: Trial, revert_pct: float | None = None) -> None:
        """What has shrunk may be within an acceptance that its first size was beyond."""
        loss.gains, loss.unasked = [], 0
        if abs(cost.size - loss.cost.size) < _OTHER_SIZE * math.hypot(cost.error, loss.cost.error):
            # A second measure of one size is no news.
            loss.finding = replace(loss.finding, revert_pct=revert_pct)
            return
        finding = replace(loss.finding, change=cost.change, revert_pct=revert_pct)
        loss.cost, loss.finding = cost, with_acceptance(finding, self.timeline.evidence)

    def _end(self, losses: Sequence[Shortfall], index: int, resolution: Resolution, how: str) -> None:
        ending = Ending(self.timeline.nights[index].night, resolution, how)
        for loss in losses:
            loss.finding = replace(loss.finding, ending=ending, gain=None, revert_pct=None)

    def _note_gain(self, rise: Rise, standing: Trial | None, *, is_felt: bool) -> None:
        """Notes a gain on one regression alone, so that it is told once: the one whose cost fell most.

        An accepted one counts too, or else accepting it would pass its gain on to another.
        """
        loss = min(
            self.standing,
            key=lambda one: _pct(one.finding) / (abs(one.span.trial.change.change_pct or 0) or 1),
        )
        said = f"{_name(rise.span)} gains {abs(rise.span.trial.change.change_pct or 0):.1f}%"
        if not is_felt:
            said += (
                f" with {_upgrade(self.timeline.changes(rise.first))}, yet the series is as slow as before"
            )
        elif standing and standing.differences:
            said += f", and the series now stands at {standing.change.change_pct:+.1f}% against its baseline"
        loss.finding = replace(loss.finding, gain=Gain(self.timeline.nights[rise.first].night, said))


def _size(loss: Shortfall) -> float:
    return loss.span.trial.size


def _pct(finding: Finding) -> float:
    return abs(finding.change.change_pct or 0) if finding.change else 0
