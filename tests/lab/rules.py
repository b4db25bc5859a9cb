"""Holds what users see, the alerts and the messages, against the truth after every night."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from gpubench_ops.alerts.view import AlertView, SeriesView
from tests.lab.world import Commit, Effect, Level, Message, Series, World

WRONG_COMMIT = "wrong commit named"
RESOLVED_WHILE_BAD = "resolved while still bad"
ACCEPTED_AS_RECOVERED = "accepted reads as recovered"
FALSE_ALERT = "false alert"
WRONG_CAUSE = "wrong cause"
NEVER_TOLD = "never told"
DROPPED = "told, still bad, but in no alert"
NEVER_NAMED = "told, but its commit never named"
STAYS_OPEN = "mended, but still open"
FALSE_IMPROVEMENT = "false improvement"
# The rest also happen to a sound product, by chance or for lack of time, and are judged by their rates.
NEVER = (WRONG_COMMIT, RESOLVED_WHILE_BAD, ACCEPTED_AS_RECOVERED, NEVER_TOLD, DROPPED)
RULES = (*NEVER, FALSE_ALERT, WRONG_CAUSE, NEVER_NAMED, STAYS_OPEN, FALSE_IMPROVEMENT)

_STILL_BAD_PCT, _MUST_TELL_PCT = 2, 5
# Nights on which a series is measured. A driver's step shows only against history, so it takes longer.
_TO_TELL_CODE, _TO_TELL_DRIVER, _TO_NAME, _TO_RESOLVE, _HISTORY_FOR_DRIVER = 4, 7, 8, 7, 5
_MISDATED = timedelta(days=3)  # noise may move a step's date by this much
_CLOSED = ("resolved", "withdrawn")
_MACHINE = ("driver", "environment", "host")


@dataclass(frozen=True)
class Breach:
    rule: str
    night: date
    what: str


def culprit_of(alert: AlertView) -> str | None:
    return alert.bisection.culprit.commit if alert.bisection and alert.bisection.culprit else None


def _loss_pct(effect: Effect, before: Level, now: Level) -> float:
    """Returns the loss that shows both in the effect's own factor and in the series' whole speed."""
    own = now.code / before.code if effect.in_code else now.machine / before.machine
    return round(100 * (1 - max(own, now.code * now.machine / (before.code * before.machine))), 6)


class Oracle:
    """Collects breaches of the rules. Each is counted once, however many nights it lasts."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.breaches: dict[tuple[str, object], Breach] = {}
        self.series_nights = 0
        self.named: dict[str, date] = {}  # each commit, and the night on which a message first named it
        self._levels: dict[Series, list[tuple[date, Level]]] = defaultdict(list)
        self._told: set[tuple[Effect, Series]] = set()
        self._triaged: set[Effect] = set()
        self._bad_nights: Counter[tuple[Effect, Series]] = Counter()
        self._mended_nights: Counter[tuple[int, Series]] = Counter()
        self._resolved: set[tuple[int, object]] = set()
        self._accepted: set[int] = set()
        self._messages_read = 0

    def triaged(self, alert: AlertView, *, accepted: bool = False) -> None:
        """Notes that somebody has dealt with the alert, so its causes need no more telling."""
        self._triaged |= {effect for view in alert.series for effect in self._near(alert, view)}
        if accepted:
            self._accepted.add(alert.id)

    def evidence_changed(self) -> None:
        """Gives the product its time again, after a result was excluded or included."""
        self._bad_nights.clear()

    def check(self, alerts: Sequence[AlertView]) -> None:
        world = self.world
        self.series_nights += len(world.tonight.tried)
        for series in world.tonight.measured:
            self._levels[series].append((world.night, world.level(series)))
        for message in world.messages[self._messages_read :]:
            self._read(message, alerts)
        self._messages_read = len(world.messages)
        resolved: set[tuple[int, object]] = set()
        for alert in (a for a in alerts if a.kind in ("regression", "failure", "improvement") and a.series):
            self._check_commit(alert)
            self._check_cause(alert)
            for view in alert.series if alert.kind != "improvement" and alert.state != "withdrawn" else ():
                key = (alert.id, (view.model, view.test, view.first_bad_date))
                if not (view.resolved_date or alert.state == "resolved"):
                    self._check_open(alert, view)
                    continue
                resolved.add(key)
                if key not in self._resolved:
                    self._check_resolved(alert, view)
        self._resolved = resolved
        self._check_told(alerts)

    def _breach(self, rule: str, key: object, what: str) -> None:
        if (rule, key) not in self.breaches:
            self.breaches[rule, key] = Breach(rule, self.world.night, what)
            self.world.say(f"BREACH, {rule}: {what}")

    def _series(self, view: SeriesView) -> frozenset[Series]:
        """Returns the series that a line stands for: a failed load is a model's, and a failed build everyone's."""
        world = self.world
        if view.model not in world.setup.load_s:
            return world.of()
        return world.of(view.model, test=view.test) or world.of(view.model)

    def _possible(self, alert: AlertView, view: SeriesView) -> list[Effect]:
        """Returns the effects of the alert's kind that the series has had at any time since it was last good."""
        start, series = (view.last_good_date or view.first_bad_date) - _MISDATED, self._series(view)
        return [
            effect
            for effect in self.world.effects
            if effect.alert_kind == alert.kind
            and effect.series & series
            and (effect.until or date.max) >= start
            and (effect.kind == "build" or view.model in self.world.setup.load_s)
        ]

    def _near(self, alert: AlertView, view: SeriesView, slack: timedelta = _MISDATED) -> list[Effect]:
        """Returns the possible effects that began when the alert says that the series went bad."""
        start = view.last_good_date - slack if view.last_good_date else date.min
        return [e for e in self._possible(alert, view) if start < e.since <= view.first_bad_date + slack]

    def _causes(self, alert: AlertView, view: SeriesView) -> list[Effect]:
        """Returns what a line is about: its commit's effect if it has one, or else what began at its date."""
        commit = self.world.commits.get(culprit_of(alert) or "")
        named = [e for e in self._possible(alert, view) if commit and commit.change.get(e) == 1]
        dated = self._near(alert, view, timedelta(0)) or self._near(alert, view)
        dated = [e for e in dated if (e.until or date.max) > view.first_bad_date] or dated
        return named or [e for e in dated if e.in_code == (alert.cause == "code")] or dated

    def _check_commit(self, alert: AlertView) -> None:
        if not (name := culprit_of(alert)) or alert.state == "withdrawn":
            return
        commit = self.world.commits[name]
        for view in (view for view in alert.series if getattr(view, "verified", True)):
            objections = [self._objection(alert, view, commit, s) for s in sorted(self._series(view))]
            if all(objections):
                what = f"alert {alert.id} blames {name[:12]} for {view.model}/{view.test}, {objections[0]}"
                self._breach(WRONG_COMMIT, (alert.id, name), what)

    def _objection(self, alert: AlertView, view: SeriesView, commit: Commit, series: Series) -> str | None:
        world = self.world
        if commit.parent is None or tuple(alert.changed.get("build", ())) != (commit.parent, commit.id):
            return "against a commit that is not its parent"
        parent = world.commits[commit.parent]
        if alert.kind == "failure":
            failure = commit.failure(series)
            guilty = failure is not None and failure not in parent.shares
            built = failure and failure.kind == "build" and {parent.id, commit.id} <= world.built
            compared = bool(built) or {(parent.id, series), (commit.id, series)} <= world.tried
        else:
            change = commit.speed(series) - parent.speed(series)
            guilty = change < -1e-9 if alert.kind == "regression" else change > 1e-9
            compared = {(parent.id, series), (commit.id, series)} <= world.measured
        if not guilty:
            return "which it does not do that to"
        return None if compared else "on which it never ran beside its parent"

    def _check_cause(self, alert: AlertView) -> None:
        lead = f"alert {alert.id} ({alert.kind}, {alert.series[0].model}/{alert.series[0].test})"
        if alert.kind == "improvement":
            series = {one for view in alert.series for one in self._series(view)}
            rises = (e for e in self.world.effects if e.kind == "speed" and e.series & series)
            if not any(effect.pct > 0 or self.world.share(effect) < 1 for effect in rises):
                self._breach(FALSE_IMPROVEMENT, alert.id, f"{lead} has no true cause")
            return
        possible = [effect for view in alert.series for effect in self._possible(alert, view)]
        causes = [effect for view in alert.series for effect in self._near(alert, view)] or possible
        if not causes:
            self._breach(FALSE_ALERT, alert.id, f"{lead} has no true cause")
        elif alert.cause in (_MACHINE if causes[0].in_code else ("code",)) and all(
            effect.in_code == causes[0].in_code for effect in causes
        ):
            self._breach(WRONG_CAUSE, alert.id, f"{lead} says {alert.cause}, but it is {causes[0]}")

    def _is_bad(self, effect: Effect, series: Series, pct: float) -> bool:
        if not self.world.share(effect):
            return False
        return (
            effect.kind != "speed"
            or _loss_pct(effect, effect.before[series], self.world.level(series)) >= pct
        )

    def _check_resolved(self, alert: AlertView, view: SeriesView) -> None:
        for effect in self._causes(alert, view):
            if any(self._is_bad(effect, s, _STILL_BAD_PCT) for s in effect.series & self._series(view)):
                rule = ACCEPTED_AS_RECOVERED if alert.id in self._accepted else RESOLVED_WHILE_BAD
                self._breach(rule, alert.id, f"alert {alert.id}, {view.model}/{view.test}, despite {effect}")

    def _check_open(self, alert: AlertView, view: SeriesView) -> None:
        world, causes = self.world, self._causes(alert, view)
        if alert.state not in ("open", "acknowledged", "stale") or not causes:
            return
        if any(world.share(effect) for effect in self._possible(alert, view)):
            return
        for series in self._series(view) & world.tonight.measured:
            self._mended_nights[alert.id, series] += 1
            if self._mended_nights[alert.id, series] >= _TO_RESOLVE:
                self._breach(STAYS_OPEN, alert.id, f"alert {alert.id}, {series}: {causes[0]} is over")

    def _standing(self, alert: AlertView) -> Iterator[SeriesView]:
        if alert.state not in _CLOSED:
            yield from (view for view in alert.series if alert.state == "accepted" or not view.resolved_date)

    def _read(self, message: Message, alerts: Sequence[AlertView]) -> None:
        """Notes what a message tells: the series that it lists as bad, whatever is wrong with them by then."""
        text = f"{message.title}\n{message.body}"
        numbers = set(map(int, re.findall(r"alerts(?:/| show )(\d+)", text)))
        for alert in (alert for alert in alerts if alert.id in numbers):
            if (name := culprit_of(alert)) and name[:12] in text:
                self.named.setdefault(name, message.night)
            for view in self._standing(alert):
                if any(view.model in line and (view.test or "") in line for line in text.splitlines()):
                    effects = self._possible(alert, view)
                    self._told |= {(e, series) for e in effects for series in e.series & self._series(view)}

    def _shows_tonight(self, effect: Effect, series: Series) -> bool:
        """Tells whether tonight's job met the effect, at a size and after a history that let it be seen."""
        world = self.world
        if effect.kind != "speed":
            return series in world.tonight.tried and world.head.failure(series) is effect
        earlier = [level for night, level in self._levels[series] if night < effect.since]
        return (
            series in world.tonight.measured
            and len(earlier) >= (1 if effect.in_code else _HISTORY_FOR_DRIVER)
            and -effect.pct * world.share(effect) >= _MUST_TELL_PCT
            and self._is_bad(effect, series, _MUST_TELL_PCT)
            and _loss_pct(effect, earlier[-1], world.level(series)) >= _MUST_TELL_PCT
        )

    def _check_told(self, alerts: Sequence[AlertView]) -> None:
        world = self.world
        listed = {(a.kind, s) for a in alerts for view in self._standing(a) for s in self._series(view)}
        named = {effect for name in self.named for effect in world.commits[name].change}
        for number, effect in enumerate(world.effects):
            if effect in self._triaged or not world.route_is_up:
                continue
            for series in sorted(s for s in effect.series if self._shows_tonight(effect, s)):
                self._bad_nights[effect, series] += 1
                nights = self._bad_nights[effect, series]
                if nights < (_TO_TELL_CODE if effect.in_code else _TO_TELL_DRIVER):
                    continue
                what = f"{series}, measured bad on {nights} nights: {effect}"
                if (effect, series) not in self._told:
                    self._breach(NEVER_TOLD, number, what)
                elif (effect.alert_kind, series) not in listed:
                    self._breach(DROPPED, number, what)
                elif effect.in_code and effect not in named and nights >= _TO_NAME:
                    self._breach(NEVER_NAMED, number, what)
