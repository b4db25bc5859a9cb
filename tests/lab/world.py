"""What is true: the commits, the machine, what each does to each series, and the noise."""

import hashlib
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from typing import Literal, NamedTuple

FIRST_NIGHT = datetime(2026, 3, 1, 1, tzinfo=UTC)
TOKENS_PER_S = {"pp512": 1000.0, "tg128": 50.0}

# A `mode` slows only some processes. A `mark` does nothing but tell the builds after it from those before.
Kind = Literal["speed", "mode", "mark", "crash", "load", "build"]
FAILURES = ("build", "load", "crash")  # in the order in which they strike


class Series(NamedTuple):
    model: str
    test: str

    def __str__(self) -> str:
        return f"{self.model}/{self.test}"


@dataclass(frozen=True)
class Noise:
    """Standard deviations, and shares of processes, in percent."""

    process: float = 1
    night: float = 3  # one draw for all of a night's processes
    build: float = 0  # one draw for each build and series
    sample: float = 0.5
    crashes: float = 1.5
    outliers: float = 1  # such a process is 10 to 30% slow


@dataclass(frozen=True)
class Setup:
    """The machine, and what its owner configured."""

    load_s: Mapping[str, float] = field(default_factory=lambda: {"alpha": 10, "beta": 10})  # by model
    build_s: float = 60
    window_hours: float = 8
    own_llama: bool = False  # the environment brings its llama.cpp, which follows the branch
    noise: Noise = Noise()


@dataclass(eq=False)
class Effect:
    """What one commit or upgrade does to some series."""

    kind: Kind
    series: frozenset[Series]
    pct: float = 100  # the change in speed, or the chance of failing
    in_code: bool = True
    rate: float = 0  # a mode's share of processes
    only_with: "Effect | None" = None  # an upgrade's effect may be on the builds that have a mark,
    only_without: "Effect | None" = None  # or on those that lack it
    since: date = date.min  # the first night that has it

    @property
    def alert_kind(self) -> str:
        return "failure" if self.kind in FAILURES else "regression" if self.pct < 0 else "improvement"

    def __str__(self) -> str:
        size = {
            "speed": f" {self.pct:+.0f}%",
            "mode": f" {self.pct:+.0f}% in {self.rate:.0%} of runs",
            "crash": f" in {self.pct:.0f}% of runs",
        }.get(self.kind, "")
        names = ", ".join(map(str, sorted(self.series)))
        some = " of later builds" * bool(self.only_with) + " of old builds" * bool(self.only_without)
        return (
            f"{'code' if self.in_code else 'machine'} {self.kind}{size} on {names}{some}, since {self.since}"
        )


Shares = Mapping[Effect, float]  # how much of each effect is left, from 0 to 1


@dataclass(eq=False)
class Commit:
    id: str
    parent: str | None
    subject: str
    at: datetime
    change: Shares  # what it sets
    shares: Shares  # all that is in effect with it
    merged: str | None = None  # its second parent
    rewritten: frozenset[Effect] = (
        frozenset()
    )  # effects whose lines have changed since, so that no revert applies

    def failure(self, series: Series) -> Effect | None:
        found = {effect.kind: effect for effect in self.shares if series in effect.series}
        return next((found[kind] for kind in FAILURES if kind in found), None)

    @property
    def builds(self) -> bool:
        return not any(effect.kind == "build" for effect in self.shares)


@dataclass(frozen=True)
class Machine:
    driver: str = "500.1"
    kernel: str = "6.8"
    effects: frozenset[Effect] = frozenset()
    cures: frozenset[Effect] = frozenset()  # commits' effects that cost nothing on it


class State(NamedTuple):
    """One build on one machine."""

    commit: Commit
    machine: Machine

    def effects(self, series: Series) -> dict[Effect, float]:
        """Returns the effects that act on a series here, each with its share."""
        marks = self.commit.shares
        code = {e: share for e, share in marks.items() if e not in self.machine.cures}
        machine = {
            e: 1.0
            for e in self.machine.effects
            if (e.only_with is None or e.only_with in marks) and e.only_without not in marks
        }
        return {e: share for e, share in (code | machine).items() if series in e.series}

    def speed(self, series: Series, without: Iterable[Effect] = ()) -> float:
        effects = self.effects(series).items()
        return math.prod(
            1 + e.pct * share / 100 for e, share in effects if e.kind == "speed" and e not in without
        )

    def cost_pct(self, effect: Effect, series: Series) -> float:
        """Returns what an effect takes from a series: its speed, or all of some runs."""
        share = self.effects(series).get(effect, 0)
        return 100 * bool(share) if effect.kind in FAILURES else -effect.pct * share


@dataclass(frozen=True)
class Message:
    night: date
    severity: str
    title: str
    body: str


@dataclass
class Tonight:
    """What the machine was asked to do in one night."""

    processes: int = 0
    gpu_s: float = 0
    tried: set[Series] = field(default_factory=set)  # by the nightly job, on the branch's tip
    measured: set[Series] = field(default_factory=set)


class World:
    """Events happen by day, and take effect on the night that `night` names."""

    def __init__(self, seed: int, setup: Setup) -> None:
        self.setup = setup
        self.series = [Series(model, test) for model in setup.load_s for test in TOKENS_PER_S]
        self.now = FIRST_NIGHT
        self.night = FIRST_NIGHT.date()
        self.commits: dict[str, Commit] = {}
        self.machines = [Machine()]  # the last is in use, and a roll-back returns to the one before
        self.effects: list[Effect] = []
        self.neighbours: dict[date, float] = {}  # the speed that another user left, by night
        self.flash_attn, self.preset_since = 1, date.min
        self.route_is_up = self.fetch_works = True
        self.messages: list[Message] = []
        self.tonight = Tonight()
        self.built: set[str] = set()  # whether or not it worked
        self.kept: set[str] = set()
        self.tried: set[tuple[str, Series]] = set()
        self.measured: set[tuple[str, Series]] = set()
        self.transcript: list[str] = []
        self.reseed(seed)
        self._night_factor = 1.0
        self._upgrades = 0
        self.head = self._add(None, "Start", {})

    def reseed(self, seed: int) -> None:
        """Keeps the streams apart, so that any version of the product meets the same history and nights."""
        self.seed = seed
        self.events, self.chance, self.ids = (random.Random(f"{seed} {s}") for s in ("events", "runs", "ids"))

    def say(self, line: str) -> None:
        self.transcript.append(f"{self.night}  {line}")

    def next_day(self) -> None:
        self.night += timedelta(days=1)
        self.now = datetime.combine(self.night, FIRST_NIGHT.timetz())
        self.tonight = Tonight()
        self._night_factor = random.Random(f"{self.seed} {self.night}").lognormvariate(
            0, self.setup.noise.night / 100
        )

    @property
    def machine(self) -> Machine:
        return self.machines[-1]

    @property
    def state(self) -> State:
        return State(self.head, self.machine)

    def of(self, *models: str, test: str | None = None) -> frozenset[Series]:
        """Returns the series of these models, or of all."""
        return frozenset(
            s for s in self.series if s.model in (models or [s.model]) and test in (None, s.test)
        )

    def ancestry(self, commit: Commit) -> Iterator[Commit]:
        """Yields a commit and then its first parents."""
        yield commit
        while commit.parent:
            commit = self.commits[commit.parent]
            yield commit

    def process_speed(self, commit: Commit, series: Series) -> float:
        """Draws the speed of one test in one process tonight."""
        state, noise = State(commit, self.machine), self.setup.noise
        speed = state.speed(series) * self._night_factor * self.neighbours.get(self.night, 1)
        if noise.build:
            speed *= random.Random(f"{commit.id} {series}").lognormvariate(0, noise.build / 100)
        for mode in (e for e in self.effects if e.kind == "mode" and e in state.effects(series)):
            speed *= 1 + mode.pct / 100 * (self.chance.random() < mode.rate)
        return TOKENS_PER_S[series.test] * speed * self.chance.lognormvariate(0, noise.process / 100)

    def push_harmless(self, count: int) -> None:
        for _ in range(count):
            self.head = self._add(self.head, f"Tidy part {len(self.commits)}", {})

    def push(self, *effects: Effect) -> Commit:
        """Pushes one commit that has all these effects."""
        self._begin(effects)
        change = dict.fromkeys(effects, 1.0)
        return self._push(f"Rework part {len(self.commits)}", change, "; ".join(map(str, effects)))

    def merge(self, effect: Effect, before: int, after: int) -> Commit:
        """Merges a branch that has the effect among harmless commits, and returns the commit that has it."""
        fork = self.head
        self.push_harmless(before)
        culprit = self.push(effect)
        self.push_harmless(after)
        branch, self.head = self.head, fork
        self.push_harmless(1)
        self._push(
            f"Merge branch {len(self.commits)}", {effect: 1}, f"merges {culprit.id[:12]}"
        ).merged = branch.id
        return culprit

    def rewrite(self, effect: Effect) -> None:
        """Pushes a harmless commit after which the effect's commit no longer reverts cleanly."""
        self._push(f"Rename part {len(self.commits)}", {}, f"rewrites the lines of {effect}")
        self.head.rewritten |= {effect}

    def fix(self, effect: Effect, left: float = 0, *, in_place: bool = False) -> Commit:
        """Pushes a commit that leaves this share of the effect. One that is `in_place` changes its lines."""
        commit = self._push(f"Fix part {len(self.commits)}", {effect: left}, f"leaves {left:.0%} of {effect}")
        commit.rewritten |= {effect} if in_place else set()
        return commit

    def revert(self, effect: Effect) -> Commit:
        culprit = next(
            c for c in reversed(self.commits.values()) if c.change.get(effect) == 1 and not c.merged
        )
        return self._push(
            f'Revert "{culprit.subject}"', dict.fromkeys(culprit.change, 0), f"reverts {effect}"
        )

    def reverted(self, culprit: Commit, onto: Commit) -> Commit | None:
        """Returns what git makes of taking a commit out of a later one, on no branch. None is a conflict."""
        if onto.rewritten & culprit.change.keys():
            return None
        parent = self.commits[culprit.parent or culprit.id]
        change = {effect: parent.shares.get(effect, 0) for effect in culprit.change}
        first_parents = list(self.ancestry(onto))
        is_in = any(c is culprit or c.change.keys() & change.keys() for c in first_parents)
        is_out = not is_in or any(c.subject == f'Revert "{culprit.subject}"' for c in first_parents)
        return onto if is_out else self._add(onto, "Revert, on no branch", change, f"{culprit.id} {onto.id}")

    def force_push(self, depth: int, *, drop_faults: bool = False) -> None:
        """Rewrites the last commits under new ids, with or without the faults that they brought."""
        *rewritten, self.head = list(self.ancestry(self.head))[: depth + 1]
        self.say(f"force-push onto {self.head.id[:12]}")
        for old in reversed(rewritten):
            change = {
                effect: share
                for effect, share in old.change.items()
                if effect in self.head.shares
                or (share == 1 and (effect.alert_kind == "improvement" or not drop_faults))
            }
            if change:
                self._push(old.subject, change, f"was {old.id[:12]}")
            else:
                self.push_harmless(1)

    def upgrade(self, *effects: Effect, kernel: bool = False, cures: Iterable[Effect] = ()) -> None:
        """Installs a new driver, or else a new kernel."""
        for effect in effects:
            effect.in_code = False
        self._begin(effects)
        self._upgrades += 1
        old = self.machine
        new = replace(old, effects=old.effects | set(effects), cures=old.cures | set(cures))
        self.machines.append(
            replace(new, kernel=f"6.{8 + self._upgrades}")
            if kernel
            else replace(new, driver=f"{500 + self._upgrades}.1")
        )
        what = [*map(str, effects), *(f"cures {effect}" for effect in cures)]
        self.say(
            f"driver {self.machine.driver}, kernel {self.machine.kernel}: {'; '.join(what) or 'harmless'}"
        )

    def roll_back(self) -> None:
        self.machines.pop()
        self.say(f"back to driver {self.machine.driver}, kernel {self.machine.kernel}")

    def share_the_machine(self, pct: float) -> None:
        self.neighbours[self.night] = 1 - pct / 100
        self.say(f"a neighbour takes {pct:.0f}% tonight")

    def _begin(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            effect.since = self.night
            self.effects.append(effect)

    def _push(self, subject: str, change: Shares, what: str) -> Commit:
        self.head = self._add(self.head, subject, change)
        self.say(f"commit {self.head.id[:12]}: {what}")
        return self.head

    def _add(self, parent: Commit | None, subject: str, change: Shares, name: str = "") -> Commit:
        shares = {**(parent.shares if parent else {}), **change}
        commit = Commit(
            id=hashlib.sha1(f"{self.seed} {name or len(self.commits)}".encode()).hexdigest(),
            parent=parent.id if parent else None,
            subject=subject,
            at=self.now - timedelta(hours=12) + timedelta(seconds=len(self.commits)),
            change=change,
            shares={effect: share for effect, share in shares.items() if share},
            rewritten=parent.rewritten if parent else frozenset(),
        )
        return self.commits.setdefault(commit.id, commit)
