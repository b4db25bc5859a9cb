"""Histories for the lab to live through, each drawn from one seed."""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from tests.lab.lab import Lab
from tests.lab.stories import STORIES, Days
from tests.lab.world import Effect, Noise, Series, Setup, World

_IMPORTED_NIGHTS = 14
_NIGHTS_BEFORE_A_STEP = 10
_NIGHTS_FOR_A_STORY = 6  # with fewer left, none begins


def _setup(rng: random.Random, noise: Noise) -> Setup:
    if rng.random() < 0.1:  # each build has a speed of its own
        noise = replace(noise, build=1)
    if rng.random() < 0.2:  # the window has room for only one of the two large models
        return Setup({"alpha": 10, "beta": 600, "gamma": 600}, window_hours=1.5, noise=noise)
    return Setup(own_llama=rng.random() < 0.2, noise=noise)


class _Life:
    """Draws each day's events, beside one story after another.

    People's triage has its own stream, since it depends on the product's alerts.
    """

    def __init__(self, lab: Lab) -> None:
        self._lab, self._world, self._rng = lab, lab.world, lab.world.events
        self._people = random.Random(f"{lab.world.seed} people")
        self._later: dict[int, list[Callable[[], object]]] = defaultdict(list)
        self._day = self._away_until = self._route_back_on = 0

    def live(self, nights: int) -> None:
        if self._rng.random() < 0.25:
            self._keep_a_history_by_hand()
        stories = self._stories(nights)
        for self._day in range(nights):
            self._world.next_day()
            self._triage()
            for event in self._later.pop(self._day, []):
                event()
            next(stories, None)
            self._push_commits()
            self._change_the_machine()
            if self._day >= self._away_until:
                self._lab.night()
            else:
                self._world.say("no night")
                self._lab.oracle.note_the_day()

    def _stories(self, nights: int) -> Days:
        yield from [None] * self._rng.randint(3, 6)
        for story in self._rng.sample(STORIES, len(STORIES)):
            if self._day < nights - _NIGHTS_FOR_A_STORY:
                self._world.say(f"story: {story.__name__}")
                yield from story(self._lab, self._some_series())

    def _after(self, days: int, event: Callable[[], object]) -> None:
        self._later[self._day + days].append(event)

    def _keep_a_history_by_hand(self) -> None:
        world, rows = self._world, []
        step_on = self._rng.randrange(5, 2 * _IMPORTED_NIGHTS)  # about a third of them have a step
        for night in range(_IMPORTED_NIGHTS):
            world.next_day()
            world.push_harmless(3)
            if night == step_on:
                world.push(Effect("speed", self._some_series(), -self._rng.uniform(20, 60)))
            rows += self._lab.rows_by_hand()
        self._after(self._rng.choice([0, 0, 3]), partial(self._lab.import_history, rows))

    def _some_series(self) -> frozenset[Series]:
        world, one = self._world, self._rng.choice(self._world.series)
        return self._rng.choice([frozenset([one]), world.of(one.model), world.of(test=one.test), world.of()])

    def _push_commits(self) -> None:
        world, rng = self._world, self._rng
        if rng.random() < 0.02:
            world.force_push(rng.randint(1, 12), drop_faults=rng.random() < 0.5)
        for effect in self._new_effects():
            world.push_harmless(rng.randint(0, 3))
            world.push(effect)
            self._plan_its_end(effect)
        world.push_harmless(rng.randint(0, 5))

    def _new_effects(self) -> Iterator[Effect]:
        world, rng = self._world, self._rng
        if rng.random() < 0.06:
            for _ in range(rng.choice([1, 1, 1, 2])):
                yield self._slowdown()
            if rng.random() < 0.2:  # another follows before the first has settled
                self._after(rng.randint(1, 2), lambda: world.push(self._slowdown()))
        if rng.random() < 0.015:
            yield Effect("speed", self._some_series(), rng.choice([5, 10, 25]))
        # A failure behind another one cannot be seen, so they come one at a time.
        if rng.random() < 0.035 and all(effect.alert_kind != "failure" for effect in world.head.shares):
            one = rng.choice(world.series)
            failures = [
                Effect("crash", frozenset([one])),
                Effect("crash", frozenset([one]), 80),
                Effect("load", world.of(one.model)),
                Effect("build", world.of()),
            ]
            yield rng.choice(failures[:-1] if world.setup.own_llama else failures)

    def _slowdown(self) -> Effect:
        return Effect("speed", self._some_series(), -self._rng.choice([3, 5, 6, 10, 10, 20, 30, 60]))

    def _plan_its_end(self, effect: Effect) -> None:
        rng = self._rng
        days = rng.randint(1, 5 if effect.kind == "build" else 14)
        if effect.alert_kind == "improvement" or (effect.kind == "speed" and rng.random() < 0.3):
            return
        if effect.kind == "speed" and rng.random() < 0.35:
            self._after(days, partial(self._fix, effect, rng.choice([0.3, 0.5])))
            days += rng.randint(1, 40)
        self._after(days, partial(self._fix, effect, 0))

    def _fix(self, effect: Effect, left: float) -> None:
        world = self._world
        if effect not in world.head.shares:  # a force-push took it out
            return
        world.push_harmless(self._rng.randint(0, 2))
        if not left and world.head.shares[effect] == 1 and self._rng.random() < 0.5:
            world.revert(effect)
        else:
            world.fix(effect, left, in_place=self._rng.random() < 0.5)

    def _change_the_machine(self) -> None:
        world, rng = self._world, self._rng
        if rng.random() < 0.03:
            pct = rng.choice([0, 0, -15, -30])
            world.upgrade(*[Effect("speed", self._some_series(), pct)] * bool(pct))
            if rng.random() < 0.5:
                self._after(rng.randint(2, 14), world.roll_back)
        if rng.random() < 0.02:
            self._away_until = self._day + rng.randint(1, 5)
        if rng.random() < 0.015:
            self._route_back_on = self._day + rng.randint(1, 10)
        world.route_is_up, world.fetch_works = self._day >= self._route_back_on, rng.random() > 0.02
        if not world.route_is_up:
            world.say("the route is down")
        if not world.fetch_works:
            world.say("git fetch fails")

    def _triage(self) -> None:
        lab, rng = self._lab, self._people
        waiting = [a for a in lab.alerts if a.state == "open" and a.kind in ("regression", "failure")]
        if not waiting or rng.random() > 0.1:
            return
        alert, action = rng.choice(waiting), rng.choice(["acknowledge", "mute", "accept", "exclude"])
        if action != "exclude":
            lab.triage(alert, action)
            if action == "accept" and rng.random() < 0.3:
                self._after(rng.randint(1, 3), partial(self._take_back, alert.id))
        elif result_id := next((view.bad_result_id for view in alert.series), None):
            lab.exclude(result_id, "looks odd")
            self._after(rng.randint(1, 3), partial(lab.exclude, result_id, None))
        lab.look()

    def _take_back(self, alert_id: int) -> None:
        for alert in (a for a in self._lab.alerts if a.id == alert_id and a.state == "accepted"):
            self._lab.triage(alert, "reopen")


def random_life(lab: Lab, seed: int, nights: int, noise: Noise) -> None:
    """Lives through anything that can happen. The lab's oracle then has the breaches."""
    setup = _setup(random.Random(f"{seed} setup"), noise)
    lab.begin(seed, setup).say(f"seed {seed}: {setup}")
    _Life(lab).live(nights)


def quiet_life(lab: Lab, seed: int, nights: int, noise: Noise) -> list[tuple[int, float]]:
    """Lives through harmless commits and drivers, and returns each night's processes and GPU seconds."""
    world, costs = lab.begin(seed, Setup(noise=noise)), []
    for _ in range(nights):
        world.next_day()
        world.push_harmless(world.events.randint(1, 8))
        if world.events.random() < 0.03:
            world.upgrade()
        lab.night()
        costs.append((world.tonight.processes, world.tonight.gpu_s))
    return costs


@dataclass(frozen=True)
class Trial:
    named_on: int | None  # 1 is the step's first night
    extra_processes: float  # until then, beyond those of as many quiet nights
    wrong: bool  # another commit was named


def _push_one_of_eight(world: World, pct: float) -> str:
    before = world.events.randrange(8)
    world.push_harmless(before)
    culprit = world.push(Effect("speed", frozenset(world.series[:1]), -pct))
    world.push_harmless(7 - before)
    return culprit.id


def step_trials(lab: Lab, seed: int, trials: int, pct: float, nights: int, noise: Noise) -> list[Trial]:
    """Slows one series in one commit of eight, and waits for the message. The trials share their quiet past."""
    world, quiet, outcomes = lab.begin(seed, Setup(noise=noise)), [], []
    for _ in range(_NIGHTS_BEFORE_A_STEP):
        lab.quiet_nights(1, commits=8)
        quiet.append(world.tonight.processes)
    past = lab.save()
    for trial in range(trials):
        lab.restore(past, random.Random(f"{seed} trial {trial}").getrandbits(48))
        world, named, extra = lab.world, lab.oracle.named, 0.0
        world.next_day()
        culprit = _push_one_of_eight(world, pct)
        lab.night()
        for night in range(1, nights + 1):
            extra += world.tonight.processes - statistics.median(quiet)
            if culprit in named or night == nights:
                break
            lab.quiet_nights(1, commits=8)
        outcomes.append(Trial(night if culprit in named else None, extra, bool(named.keys() - {culprit})))
    return outcomes
