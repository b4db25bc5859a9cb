"""What is true: the commits, the driver, what each does to each series, and the machine's noise."""

import hashlib
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from typing import Literal, NamedTuple

FIRST_NIGHT = datetime(2026, 3, 1, 1, tzinfo=UTC)
TOKENS_PER_S = {"pp512": 1000.0, "tg128": 50.0}

Kind = Literal["speed", "crash", "load", "build"]


class Series(NamedTuple):
    model: str
    test: str

    def __str__(self) -> str:
        return f"{self.model}/{self.test}"


class Level(NamedTuple):
    """A series' true speed, as the code's and the machine's factors on its first speed."""

    code: float
    machine: float


@dataclass(frozen=True)
class Noise:
    """Standard deviations, and shares of processes, in percent."""

    process: float = 1
    night: float = 3  # one draw for all of a night's processes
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
    """What one commit or driver does to some series."""

    kind: Kind
    series: frozenset[Series]
    pct: float = 100  # the change in speed, or the chance of failing
    in_code: bool = True
    since: date = date.min  # the first night that has it
    until: date | None = None  # the first night without it
    before: dict[Series, Level] = field(default_factory=dict)

    @property
    def alert_kind(self) -> str:
        return "failure" if self.kind != "speed" else "regression" if self.pct < 0 else "improvement"

    def __str__(self) -> str:
        size = {"speed": f" {self.pct:+.0f}%", "crash": f" in {self.pct:.0f}% of runs"}.get(self.kind, "")
        names = ", ".join(map(str, sorted(self.series)))
        return f"{'code' if self.in_code else 'driver'} {self.kind}{size} on {names}, since {self.since}"


Shares = Mapping[Effect, float]  # how much of each effect is left, from 0 to 1


def _speed(shares: Shares, series: Series) -> float:
    return math.prod(
        1 + effect.pct * share / 100
        for effect, share in shares.items()
        if effect.kind == "speed" and series in effect.series
    )


@dataclass(eq=False)
class Commit:
    id: str
    parent: str | None
    subject: str
    at: datetime
    change: Shares  # what it sets
    shares: Shares  # all that is in effect with it

    def speed(self, series: Series) -> float:
        return _speed(self.shares, series)

    def failure(self, series: Series) -> Effect | None:
        """Returns the failure that strikes first: the build's, the load's, or the test's."""
        found = {effect.kind: effect for effect in self.shares if series in effect.series}
        return found.get("build") or found.get("load") or found.get("crash")

    @property
    def builds(self) -> bool:
        return not any(effect.kind == "build" for effect in self.shares)


@dataclass(frozen=True)
class Driver:
    version: str
    shares: Shares


@dataclass(frozen=True)
class Message:
    night: date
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
        self.drivers = [Driver("500.1", {})]
        self.effects: list[Effect] = []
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
    def driver(self) -> Driver:
        return self.drivers[-1]

    def share(self, effect: Effect) -> float:
        return (self.head if effect.in_code else self.driver).shares.get(effect, 0)

    def level(self, series: Series) -> Level:
        return Level(self.head.speed(series), _speed(self.driver.shares, series))

    def of(self, *models: str, test: str | None = None) -> frozenset[Series]:
        """Returns the series of these models, or of all."""
        return frozenset(
            s for s in self.series if s.model in (models or [s.model]) and test in (None, s.test)
        )

    def ancestry(self, commit: Commit) -> Iterator[Commit]:
        """Yields a commit and then its ancestors."""
        yield commit
        while commit.parent:
            commit = self.commits[commit.parent]
            yield commit

    def process_speed(self, commit: Commit, series: Series) -> float:
        """Draws the speed of one test in one process tonight."""
        level = commit.speed(series) * _speed(self.driver.shares, series) * self._night_factor
        return (
            TOKENS_PER_S[series.test] * level * self.chance.lognormvariate(0, self.setup.noise.process / 100)
        )

    def push_harmless(self, count: int) -> None:
        for _ in range(count):
            self.head = self._add(self.head, f"Tidy part {len(self.commits)}", {})

    def push(self, effect: Effect) -> Commit:
        self._begin(effect)
        return self._push(f"Rework part {len(self.commits)}", {effect: 1}, str(effect))

    def mend(self, effect: Effect, left: float = 0) -> Commit:
        """Pushes a commit that leaves this share of the effect."""
        return self._push(f"Fix part {len(self.commits)}", {effect: left}, f"leaves {left:.0%} of {effect}")

    def revert(self, effect: Effect) -> Commit:
        culprit = next(commit for commit in self.ancestry(self.head) if commit.change.get(effect) == 1)
        return self._push(f'Revert "{culprit.subject}"', {effect: 0}, f"reverts {effect}")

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
                self.head = self._add(self.head, f"Tidy part {len(self.commits)}", {})
        self._note_ends()

    def upgrade_driver(self, series: Iterable[Series] = (), pct: float = 0) -> None:
        shares = dict(self.driver.shares)
        if pct:
            effect = Effect("speed", frozenset(series), pct, in_code=False)
            self._begin(effect)
            shares[effect] = 1
        self._upgrades += 1
        self.drivers.append(Driver(f"{500 + self._upgrades}.1", shares))
        self.say(f"driver {self.driver.version}: {self.effects[-1] if pct else 'harmless'}")

    def roll_driver_back(self) -> None:
        self.drivers.pop()
        self.say(f"driver back to {self.driver.version}")
        self._note_ends()

    def _begin(self, effect: Effect) -> None:
        effect.since, effect.before = self.night, {series: self.level(series) for series in effect.series}
        self.effects.append(effect)

    def _note_ends(self) -> None:
        for effect in self.effects:
            effect.until = None if self.share(effect) else effect.until or self.night

    def _push(self, subject: str, change: Shares, what: str) -> Commit:
        self.head = self._add(self.head, subject, change)
        self.say(f"commit {self.head.id[:12]}: {what}")
        self._note_ends()
        return self.head

    def _add(self, parent: Commit | None, subject: str, change: Shares) -> Commit:
        shares = {**(parent.shares if parent else {}), **change}
        commit = Commit(
            id=hashlib.sha1(f"{self.seed} {len(self.commits)}".encode()).hexdigest(),
            parent=parent.id if parent else None,
            subject=subject,
            at=self.now - timedelta(hours=12) + timedelta(seconds=len(self.commits)),
            change=change,
            shares={effect: share for effect, share in shares.items() if share},
        )
        self.commits[commit.id] = commit
        return commit
