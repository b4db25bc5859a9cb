"""Holds what users see, the alerts and the messages, against the planted truth after every night.

It knows each cause's present cost on each series, and what the user was told or has accepted. It uses none of
the product's rules.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

from gpubench_ops.alerts.view import AlertView, SeriesView
from tests.lab.world import Commit, Effect, Message, Series, State, World

WRONG_COMMIT = "wrong commit named"
WRONG_CAUSE = "wrong cause"
RESOLVED_WHILE_BAD = "resolved while still bad"
NEVER_TOLD = "a lasting loss never told"
DROPPED = "told, still bad, but in no alert"
TOLD_LATE = "told late"
FALSE_ALERT = "false alert"
NEVER_NAMED = "told, but its commit never named"
STAYS_OPEN = "fixed, but still open"
FALSE_IMPROVEMENT = "false improvement"
# The rest also happen to a sound product, by chance or for lack of time, and are judged by their rates.
NEVER = (WRONG_COMMIT, WRONG_CAUSE, RESOLVED_WHILE_BAD, NEVER_TOLD, DROPPED)
RULES = (*NEVER, TOLD_LATE, FALSE_ALERT, NEVER_NAMED, STAYS_OPEN, FALSE_IMPROVEMENT)

_STILL_BAD_PCT, _MUST_TELL_PCT = 2, 5
_TOLD_SHARE = 0.6  # of a loss, below which what was told is another loss
# Nights on which a series is measured. A machine's step shows only against history, so it takes longer.
_TO_TELL_CODE, _TO_TELL_MACHINE, _TO_NAME, _TO_RESOLVE, _HISTORY_FOR_MACHINE = 4, 7, 8, 7, 5
_MISDATED = timedelta(days=3)  # noise may move a step's date by this much

Loss = tuple[Effect, Series]


@dataclass(frozen=True)
class Breach:
    rule: str
    night: date
    what: str


def culprit_of(alert: AlertView) -> str | None:
    return alert.bisection.culprit.commit if alert.bisection and alert.bisection.culprit else None


def _stands(alert: AlertView, view: SeriesView) -> bool:
    return (
        alert.state not in ("resolved", "withdrawn") and not view.resolved_date and view.lapsed != "withdrawn"
    )


def _name(alert: AlertView, view: SeriesView) -> str:
    return f"alert {alert.id} ({alert.kind}, {view.model}/{view.test})"


class Oracle:
    """Collects breaches of the rules. Each is counted once, however many nights it lasts."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.breaches: dict[tuple[str, object], Breach] = {}
        self.series_nights = 0
        self.kept_by_hand_since = date.max
        self.named: dict[str, date] = {}  # each commit, and the night on which a message first named it
        self._states: dict[date, State] = {world.night: world.state}
        self._measured: dict[Series, list[date]] = defaultdict(list)
        self._told: dict[Loss, float] = defaultdict(float)  # the largest size that somebody was shown
        self._accepted: dict[int, set[Loss]] = {}  # by alert
        self._ended: set[Loss] = set()  # said to be over, whether rightly or not
        self._overdue: dict[Loss, float] = {}  # the size at which it should have been told
        self._bad_nights: Counter[Loss] = Counter()
        self._fixed_nights: Counter[tuple[int, Series]] = Counter()
        self._resolved: set[object] = set()
        self._messages_read = 0

    def triaged(self, alert: AlertView, action: str) -> None:
        """Notes that somebody has looked at the alert, so what it shows needs no more telling."""
        shown = self._show(alert)
        if action == "accept":
            self._accepted.setdefault(alert.id, set()).update(shown)
        elif action == "reopen":
            self._accepted.pop(alert.id, None)

    def evidence_changed(self) -> None:
        """Gives the product its time again, after a result was excluded or included."""
        self._bad_nights.clear()

    def note_the_day(self) -> None:
        self._states[self.world.night] = self.world.state

    def check(self, alerts: Sequence[AlertView]) -> None:
        world = self.world
        self.note_the_day()
        self.series_nights += len(world.tonight.tried)
        for series in world.tonight.measured:
            self._measured[series].append(world.night)
        for message in world.messages[self._messages_read :]:
            self._read(message, alerts)
        self._messages_read, resolved = len(world.messages), set[object]()
        for alert in (a for a in alerts if a.kind in ("regression", "failure", "improvement") and a.series):
            if alert.state == "muted":
                self._show(alert)
            for view in (v for v in alert.series if alert.state != "withdrawn" and v.lapsed != "withdrawn"):
                self._check_commit(alert, view)
                self._check_cause(alert, view)
                if alert.kind != "improvement" and _stands(alert, view):
                    self._check_open(alert, view)
                elif alert.kind != "improvement":
                    resolved.add(key := (alert.id, view.series_id, view.first_bad_date))
                    if key not in self._resolved:
                        self._check_resolved(alert, view, alerts)
        self._resolved = resolved
        self._check_told(alerts)

    def _breach(self, rule: str, key: object, what: str) -> None:
        if (rule, key) not in self.breaches:
            self.breaches[rule, key] = Breach(rule, self.world.night, what)
            self.world.say(f"BREACH, {rule}: {what}")

    def _series(self, view: SeriesView) -> frozenset[Series]:
        """Returns the series that a line stands for: a failed load is a model's, and a failed build everyone's."""
        world = self.world
        if view.model not in world.setup.load_s or view.status == "build_failed":
            return world.of()
        return world.of(view.model, test=view.test) or world.of(view.model)

    def _state_before(self, night: date) -> State:
        return self._states[max((n for n in self._states if n < night), default=min(self._states))]

    def _arrived(self, alert: AlertView, view: SeriesView, slack: timedelta) -> list[Effect]:
        """Returns the effects whose cost rose, or for an improvement fell, when the line says that it moved."""
        start = view.last_good_date - slack if view.last_good_date else date.min
        nights = [night for night in self._states if start < night <= view.first_bad_date + slack]
        sign = -1 if alert.kind == "improvement" else 1
        return [
            effect
            for effect in self.world.effects
            if (effect.alert_kind == "failure") == (alert.kind == "failure")
            and any(
                sign * self._states[night].cost_pct(effect, series)
                > sign * self._state_before(night).cost_pct(effect, series)
                for night in nights
                for series in self._series(view)
            )
        ]

    def _is_in_code(self, effect: Effect) -> set[bool]:
        """A commit's cost comes back with the machine too, when the driver that cured it is rolled back."""
        was_cured = any(effect in state.machine.cures for state in self._states.values())
        return {effect.in_code, *([False] if was_cured else [])}

    def _causes(self, alert: AlertView, view: SeriesView) -> list[Effect]:
        """Returns what a line is about: its commit's effect if it has one, or else what arrived at its date."""
        commit, series = self.world.commits.get(culprit_of(alert) or ""), self._series(view)
        if commit and view.verified and alert.cause == "code":
            return [e for e in commit.change if e.series & series and e.alert_kind == alert.kind]
        sides = {"code": {True}, "unknown": {True, False}}.get(alert.cause, {False})
        exact, near = (
            [e for e in self._arrived(alert, view, slack) if sides & self._is_in_code(e)]
            for slack in (timedelta(0), _MISDATED)
        )
        return exact or near

    def _check_commit(self, alert: AlertView, view: SeriesView) -> None:
        if (name := culprit_of(alert)) and view.verified:
            commit = self.world.commits[name]
            objections = [self._objection(alert, commit, series) for series in sorted(self._series(view))]
            if all(objections):
                what = f"{_name(alert, view)} blames {name[:12]}, {objections[0]}"
                self._breach(WRONG_COMMIT, (alert.id, name), what)

    def _objection(self, alert: AlertView, commit: Commit, series: Series) -> str | None:
        world = self.world
        if (
            commit.parent is None
            or not alert.bisection
            or alert.bisection.narrowed != (commit.parent, commit.id)
        ):
            return "against a commit that is not its parent"
        if commit.merged:
            return "which only merges the commit at fault"
        parent = world.commits[commit.parent]
        if alert.kind == "failure":
            failure = commit.failure(series)
            guilty = failure is not None and failure not in parent.shares
            built = failure and failure.kind == "build" and {parent.id, commit.id} <= world.built
            compared = bool(built) or {(parent.id, series), (commit.id, series)} <= world.tried
        else:
            sign = 1 if alert.kind == "regression" else -1
            guilty = any(
                sign * State(commit, machine).cost_pct(e, series)
                > sign * State(parent, machine).cost_pct(e, series)
                for machine in {state.machine for state in self._states.values()}
                for e in world.effects
                if e.alert_kind != "failure"
            )
            compared = {(parent.id, series), (commit.id, series)} <= world.measured
        if not guilty:
            return "which it does not do that to"
        # A machine's alert names the commit that one of its series was searched on.
        return None if compared or alert.cause != "code" else "on which it never ran beside its parent"

    def _check_cause(self, alert: AlertView, view: SeriesView) -> None:
        if self._causes(alert, view):
            return
        others = self._arrived(alert, view, _MISDATED)
        if alert.kind == "improvement":
            if not others:
                self._breach(FALSE_IMPROVEMENT, alert.id, f"{_name(alert, view)} has no true cause")
        elif view.first_bad_date in self.world.neighbours and alert.provisional and _stands(alert, view):
            return  # nothing can tell it from the upgrade yet
        elif others or (alert.cause == "code" and culprit_of(alert) and view.verified):
            what = f"{_name(alert, view)} says {alert.cause}, on {view.first_bad_date}"
            self._breach(WRONG_CAUSE, alert.id, f"{what}, but it is {others[0] if others else 'not'}")
        else:
            self._breach(FALSE_ALERT, alert.id, f"{_name(alert, view)} has no true cause")

    def _is_back(self, effect: Effect, series: Series, since: date) -> bool:
        """Tells whether, at some commit since that night, the series had the speed that it had before a loss.

        Accepted losses are left out of both speeds. Losses that stood then and are gone now are left out of the old,
        if the series had ever been measured without them. An edited preset is a new series.
        """
        world, before = self.world, self._state_before(effect.since)
        accepted = {e for losses in self._accepted.values() for e, s in losses if s == series}
        for night, state in (item for item in self._states.items() if item[0] >= since):
            earlier = set(world.ancestry(self._state_before(night - _MISDATED).commit))
            for commit in (c for c in world.ancestry(state.commit) if c is state.commit or c not in earlier):
                now = State(commit, state.machine)
                then = State(before.commit, state.machine if effect.in_code else before.machine)
                gone = [
                    e
                    for e in world.effects
                    if e.pct < 0 and now.cost_pct(e, series) < then.cost_pct(e, series)
                    if e.since
                    > max(world.preset_since, min([self.kept_by_hand_since, *self._measured[series]]))
                ]
                starts = (State(self._state_before(e.since).commit, then.machine) for e in gone if e.in_code)
                baseline = min(
                    [then.speed(series, {*accepted, *gone}), *(s.speed(series, accepted) for s in starts)]
                )
                if 100 * (1 - now.speed(series, accepted) / baseline) < self._still_bad_pct:
                    return True
        return False

    @property
    def _still_bad_pct(self) -> float:
        """Nothing can tell a smaller loss from two builds that differ for no reason."""
        return _STILL_BAD_PCT + 2 * self.world.setup.noise.build

    def _check_resolved(self, alert: AlertView, view: SeriesView, alerts: Sequence[AlertView]) -> None:
        since = view.resolved_date or self.world.night
        states = [state for night, state in self._states.items() if night >= since]
        elsewhere = {loss for other in alerts for loss in self._losses(other)}
        is_recovered = view.resolution == "recovered"
        for effect in self._causes(alert, view):
            for series in effect.series & self._series(view):
                self._ended.add((effect, series))
                is_bad = all(state.cost_pct(effect, series) >= self._still_bad_pct for state in states)
                # A line that names no commit may stand for several causes, of which one has its own line by now.
                is_moved = (effect, series) in elsewhere and not (culprit_of(alert) and view.verified)
                if (
                    is_bad
                    and not is_moved
                    and not (is_recovered and effect.kind == "speed" and self._is_back(effect, series, since))
                ):
                    self._breach(RESOLVED_WHILE_BAD, alert.id, f"{_name(alert, view)}, despite {effect}")

    def _check_open(self, alert: AlertView, view: SeriesView) -> None:
        world, causes = self.world, self._causes(alert, view)
        if alert.state not in ("open", "acknowledged") or view.first_bad_date < world.preset_since:
            return
        for series in self._series(view) & world.tonight.measured:
            # A gain that was rolled back is a loss for as long as it is absent.
            if causes and all(
                (e in world.state.effects(series)) == (e.alert_kind == "improvement") for e in causes
            ):
                self._fixed_nights[alert.id, series] += 1
                if self._fixed_nights[alert.id, series] >= _TO_RESOLVE:
                    self._breach(STAYS_OPEN, alert.id, f"alert {alert.id}, {series}: {causes[0]} is over")

    def _sizes(self, alert: AlertView) -> Iterator[tuple[Loss, float]]:
        for view in (v for v in alert.series if _stands(alert, v) and alert.kind != "improvement"):
            for effect in self._causes(alert, view):
                for series in effect.series & self._series(view):
                    yield (effect, series), abs(view.change_pct or 100)

    def _losses(self, alert: AlertView) -> set[Loss]:
        return {loss for loss, _ in self._sizes(alert)}

    def _show(self, alert: AlertView) -> set[Loss]:
        for loss, pct in self._sizes(alert):
            self._told[loss] = max(self._told[loss], pct)
        return self._losses(alert)

    def _read(self, message: Message, alerts: Sequence[AlertView]) -> None:
        text = f"{message.title}\n{message.body}"
        numbers = set(map(int, re.findall(r"alerts(?:/| show )(\d+)", text)))
        for alert in (alert for alert in alerts if alert.id in numbers):
            if (name := culprit_of(alert)) and name[:12] in text:
                self.named.setdefault(name, message.night)
            lines = text.splitlines()
            listed = [v for v in alert.series if any(v.model in x and (v.test or "") in x for x in lines)]
            self._show(alert.model_copy(update={"series": listed}))

    def _felt_pct(self, effect: Effect, series: Series) -> float:
        """Returns how much of a loss tonight's job met, if the nights before it let that be seen."""
        world = self.world
        if effect.alert_kind == "failure":
            return 100 * (series in world.tonight.tried and world.head.failure(series) is effect)
        start = date.min if effect.in_code and effect.since == world.preset_since else world.preset_since
        earlier = [night for night in self._measured[series] if start <= night < effect.since]
        if series not in world.tonight.measured or len(earlier) < (
            1 if effect.in_code else _HISTORY_FOR_MACHINE
        ):
            return 0
        if effect.kind == "mode":
            return world.state.cost_pct(effect, series)
        # A gain of the same night, on the same side, may have made up for it before any night could see it.
        then = self._states[earlier[-1]]
        now = self._states[next(night for night in self._measured[series] if night >= effect.since)]
        ends = (State(then.commit, now.machine), now if effect.in_code else then)
        old, new = ends if effect.in_code else ends[::-1]
        return min(world.state.cost_pct(effect, series), 100 * (1 - new.speed(series) / old.speed(series)))

    def _check_told(self, alerts: Sequence[AlertView]) -> None:
        world = self.world
        listed = {loss for alert in alerts for loss in self._losses(alert)}
        named = {effect for name in self.named for effect in world.commits[name].change}
        accepted = {loss for losses in self._accepted.values() for loss in losses}
        must_tell = _MUST_TELL_PCT + 2 * world.setup.noise.build
        for number, effect in enumerate(world.effects if world.route_is_up else ()):
            for series in sorted(effect.series if effect.alert_kind != "improvement" else ()):
                loss, felt = (effect, series), self._felt_pct(effect, series)
                if felt < must_tell and not math.isclose(felt, must_tell):
                    continue
                self._bad_nights[loss] += 1
                nights = self._bad_nights[loss]
                if nights < (_TO_TELL_CODE if effect.in_code else _TO_TELL_MACHINE) or loss in self._ended:
                    continue
                what = f"{series}, measured {felt:.0f}% bad on {nights} nights: {effect}"
                if self._told[loss] < _TOLD_SHARE * felt:
                    self._breach(NEVER_TOLD, number, what)
                    self._overdue[loss] = felt
                elif loss not in listed:
                    self._breach(DROPPED, number, what)
                elif effect.in_code and effect not in named and loss not in accepted and nights >= _TO_NAME:
                    self._breach(NEVER_NAMED, number, what)
        self._note_late_tellings()

    def _note_late_tellings(self) -> None:
        untold = {
            effect for (effect, s), pct in self._overdue.items() if self._told[effect, s] < _TOLD_SHARE * pct
        }
        for number, effect in enumerate(self.world.effects):
            if effect not in untold and (breach := self.breaches.pop((NEVER_TOLD, number), None)):
                self.breaches[TOLD_LATE, number] = replace(breach, rule=TOLD_LATE)
