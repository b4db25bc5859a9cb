"""Every two events on one night or on two in a row, after each kind of past.

The machine is steady, so a broken rule is a fault of reasoning and not bad luck.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from tests.lab.lab import Lab, Saved
from tests.lab.world import Effect, Noise, Setup, World

_SETUP = Setup({"alpha": 10}, noise=Noise(process=0.3, night=0.3, crashes=0, outliers=0))
_NIGHTS_BEFORE, _NIGHTS_AFTER = 7, 7
LOSS_PCT, _SEED = 15, 1


class Past(NamedTuple):
    """What a commit and a driver have each cost so far, and what became of their alerts."""

    commit: str | None = None
    driver: str | None = None

    def __str__(self) -> str:
        return " and ".join(f"{how} {what}" for what, how in self._asdict().items() if how) or "quiet"


PASTS = (
    Past(),
    Past(commit="open"),
    Past(commit="accepted"),
    Past(commit="rewritten"),
    Past(driver="open"),
    Past(driver="accepted"),
    Past("open", "open"),
)


@dataclass(frozen=True)
class _Events:
    """What can happen. `pct` is the size of a new loss; a gain is as large as it takes to cancel one."""

    lab: Lab
    pct: float

    @property
    def world(self) -> World:
        return self.lab.world

    def _loss(self, only_without: Effect | None = None) -> Effect:
        return Effect("speed", self.world.of(), -self.pct, only_without=only_without)

    def _gain(self) -> Effect:
        return Effect("speed", self.world.of(), 100 * self.pct / (100 - self.pct))

    @property
    def _culprit(self) -> Effect:
        return next(effect for effect in self.world.effects if effect.in_code and effect.kind == "speed")

    def slow_commit(self) -> None:
        self.world.push(self._loss())

    def fast_commit(self) -> None:
        self.world.push(self._gain())

    def revert(self) -> None:
        self.world.revert(self._culprit)

    def fix(self) -> None:
        self.world.fix(self._culprit)

    def half_fix(self) -> None:
        self.world.fix(self._culprit, 0.5)

    def force_push(self) -> None:
        self.world.force_push(12)

    def slow_driver(self) -> None:
        self.world.upgrade(self._loss())

    def fast_driver(self) -> None:
        self.world.upgrade(self._gain())

    def harmless_driver(self) -> None:
        self.world.upgrade()

    def curing_driver(self) -> None:
        self.world.upgrade(cures=[self._culprit])

    def driver_slow_on_old_builds(self) -> None:
        self.world.push(mark := Effect("mark", self.world.of(), 0))
        self.world.upgrade(self._loss(only_without=mark))

    def roll_back(self) -> None:
        self.world.roll_back()

    def crashing_commit(self) -> None:
        self.world.push(Effect("crash", self.world.of(test="pp512")))

    def broken_build(self) -> None:
        """Lasts one night."""
        self.world.push(Effect("build", self.world.of()))

    def neighbour(self) -> None:
        self.world.share_the_machine(LOSS_PCT)

    def edited_preset(self) -> None:
        self.lab.edit_the_preset()

    def failed_fetch(self) -> None:
        self.world.fetch_works = False
        self.world.say("git fetch fails")


_OF_CODE = ("slow_commit", "fast_commit", "revert", "fix", "half_fix", "force_push")
_OF_MACHINE = (
    "slow_driver",
    "fast_driver",
    "harmless_driver",
    "curing_driver",
    "driver_slow_on_old_builds",
    "roll_back",
)
_MISHAPS = ("crashing_commit", "broken_build", "neighbour", "edited_preset", "failed_fetch")
_REPAIRS = {"revert", "fix", "half_fix", "curing_driver"}


class Coincidence(NamedTuple):
    past: Past
    first: str
    second: str
    nights_apart: int
    second_pct: float = LOSS_PCT

    @property
    def events(self) -> str:
        size = f" of {self.second_pct:g}%" * (self.second_pct != LOSS_PCT)
        return f"{self.first} {'then' if self.nights_apart else 'with'} {self.second}{size}"

    def __str__(self) -> str:
        return f"{self.past}: {self.events}"

    @property
    def can_happen(self) -> bool:
        events = [self.first, self.second]
        repairs = [event for event in events if event in _REPAIRS]
        drivers = bool(self.past.driver) + (self.first in _OF_MACHINE[:-1] and self.second == "roll_back")
        if len(repairs) > bool(self.past.commit) or events.count("roll_back") > drivers:
            return False
        if self.past.commit == "rewritten" and "revert" in events:
            return False
        # A night sees only the day's last driver, and no order between a commit and a driver.
        return bool(self.nights_apart) or self.first in _OF_CODE or self.second in _MISHAPS


def coincidences(past: Past) -> Iterator[Coincidence]:
    events = (*_OF_CODE, *_OF_MACHINE)
    mishaps = _MISHAPS if past in PASTS[:2] else ()  # to save time
    pairs = [*product(events, (*events, *mishaps)), *product(mishaps, events)]
    for (first, second), apart in product(pairs, (0, 1)):
        has_a_size = first in events and second.startswith(("slow", "fast", "driver_slow"))
        for pct in (LOSS_PCT, 2 * LOSS_PCT)[: 1 + has_a_size]:
            if (one := Coincidence(past, first, second, apart, pct)).can_happen:
                yield one


def named(name: str) -> Coincidence:
    for one in (one for past in PASTS for one in coincidences(past) if str(one) == name):
        return one
    raise ValueError(f"no coincidence is named {name!r}")


def _day(lab: Lab, *events: Callable[[], None]) -> None:
    world = lab.world
    world.next_day()
    world.fetch_works = True
    for effect in (effect for effect in world.head.shares if effect.kind == "build"):
        world.fix(effect)
    for event in events:
        world.push_harmless(1)
        event()
    world.push_harmless(1)
    lab.night()


def live_the_past(lab: Lab, past: Past) -> Saved:
    world = lab.begin(_SEED, _SETUP)
    events = _Events(lab, LOSS_PCT)
    lab.quiet_nights(_NIGHTS_BEFORE)
    for how, event in ((past.commit, events.slow_commit), (past.driver, events.slow_driver)):
        if how:
            _day(lab, event)
            if how == "rewritten":
                world.rewrite(world.effects[-1])
            lab.quiet_nights(2)
            if how == "accepted":
                lab.triage(lab.alerts[0], "accept")
    return lab.save()


def live_on(lab: Lab, past: Saved, one: Coincidence) -> None:
    """The lab's oracle then has the breaches."""
    lab.restore(past, _SEED + 1)  # the past's seed would give its results' ids again
    first = getattr(_Events(lab, LOSS_PCT), one.first)
    second = getattr(_Events(lab, one.second_pct), one.second)
    for events in ([first], [second]) if one.nights_apart else ([first, second],):
        _day(lab, *events)
    for _ in range(_NIGHTS_AFTER):
        _day(lab)
