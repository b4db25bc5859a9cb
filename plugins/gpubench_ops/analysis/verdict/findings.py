"""The parts of a verdict."""

from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal, NamedTuple

from gpubench_ops.analysis.attribution import Cause
from gpubench_ops.analysis.verdict.evidence import Changes, Evidence
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.change import Change
from gpubench_ops.records.history import Night

Kind = Literal["regression", "improvement", "failure", "missing", "budget"]
Resolution = Literal["fixed", "recovered"]


class Request(NamedTuple):
    """What a verdict wants done next.

    - list: no process, but the commits between two builds.
    - revert: no process, but the new build with the old commit taken out.
    - rerun: the latest night's build, alone.
    - check: two builds, to see whether the code changed the series.
    - search: two commits, on the way to a culprit.
    - retest: two builds, to see whether a regression is over.
    - link: a new control against the series' baseline build.
    """

    aim: Literal["list", "revert", "rerun", "check", "search", "retest", "link"]
    old: str = ""
    new: str = ""
    times: int = 1  # of pairs or processes that are needed at least
    in_turns: bool = False  # where the two builds can
    may_go_ahead: bool = False  # it is on the way to a culprit, which other series can then try at once

    @property
    def needs_a_gpu(self) -> bool:
        return self.aim not in ("list", "revert")


class Ending(NamedTuple):
    night: date
    resolution: Resolution
    how: str = ""


class Gain(NamedTuple):
    """A gain that ended none of a series' regressions."""

    night: date
    said: str


class Suspect(NamedTuple):
    """Something that looks wrong, and is not to be told to anyone yet."""

    first_bad: Night
    change_pct: float | None = None


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with one series, or was until its `ending`."""

    kind: Kind
    first_bad: Night
    last_good: Night | None
    evidence: str
    cause: Cause = "unknown"
    changed: Changes = field(default_factory=dict)
    culprit: str | None = None
    verified: bool = False  # the culprit was measured against its parent, on this series
    by_experiment: bool = False  # two builds were run side by side
    bisection: Bisection | None = None
    change: Change | None = None
    status: str | None = None
    provisional: bool = False
    gain: Gain | None = None
    revert_pct: float | None = None  # what reverting the culprit on a later build was measured to give back
    ending: Ending | None = None
    acceptance: int | None = None  # the one that covers it

    @property
    def over(self) -> date | None:
        return self.ending and self.ending.night

    @property
    def builds(self) -> tuple[str, str] | None:
        """The builds between which the code is at fault, or has not been cleared."""
        return self.changed.get("build") if self.cause == "code" or not self.by_experiment else None

    @property
    def machine(self) -> dict[str, str]:
        """The machine's new fields, unless the code is at fault."""
        return {k: new for k, (_, new) in self.changed.items() if k != "build" and self.cause != "code"}

    def unless_contradicted(self, evidence: Evidence) -> "Finding":
        """Takes the blame off the code if the same builds did no harm in another environment."""
        size = self.change.change_pct if self.change else None
        if self.cause != "code" or not (spared := evidence.spared(self.changed["build"], size)):
            return self
        said = f"{self.evidence}; the same builds did no such thing in {', '.join(spared)}"
        return replace(self, cause="unknown", evidence=said)


@dataclass
class Answer:
    """What one question gives. `findings` has those that are over too, and `requests` are most urgent first."""

    findings: list[Finding] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    suspect: Suspect | None = None
    bookmark: dict[str, Any] | None = field(default=None, compare=False)
