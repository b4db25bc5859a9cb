"""Chooses the next step of a bisection. It keeps no state, so a search can resume on any night."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

CommitMark = Literal["good", "bad", "skip"]


@dataclass(frozen=True)
class Probe:
    """Measure this commit next. `remaining` commits could still be the culprit."""

    commit: str
    remaining: int


@dataclass(frozen=True)
class Range:
    """The culprit is one of `commits`: those after `good`, up to and including `bad`."""

    good: str
    bad: str
    commits: tuple[str, ...]


def next_step(
    commits: Sequence[str], marks: Mapping[str, CommitMark], likely: Sequence[str] = ()
) -> Probe | Range:
    """Returns the commit to measure next, or the range that cannot be narrowed further.

    `commits` run from the known good one to the known bad one, both included, and `marks` are as in `git
    bisect`. A good commit after a bad one means that the earlier slowdown was fixed or mismeasured, so the
    search follows the slowdown that lasts to the end. Those that are `likely` to lie next to the culprit go first.
    """
    if len(commits) < 2 or len(set(commits)) != len(commits):
        raise ValueError("a bisection needs two or more different commits, from the good one to the bad one")
    if wrong := set(marks.values()) - {"good", "bad", "skip"}:
        raise ValueError(f"a commit is marked 'good', 'bad' or 'skip', not {wrong.pop()!r}")
    last = len(commits) - 1
    good = max((i for i in range(1, last) if marks.get(commits[i]) == "good"), default=0)
    bad = min((i for i in range(good + 1, last) if marks.get(commits[i]) == "bad"), default=last)
    if all(commit in marks for commit in commits[good + 1 : bad]):
        return Range(commits[good], commits[bad], tuple(commits[good + 1 : bad + 1]))
    if hint := next((c for c in likely if c not in marks and c in commits[good + 1 : bad]), None):
        return Probe(hint, bad - good)
    # Commits that do not build come in runs, so halve the widest untried stretch instead of trying next door.
    tried = [good, *(i for i in range(good + 1, bad) if commits[i] in marks), bad]
    after, before = max(pairwise(tried), key=lambda gap: gap[1] - gap[0])
    return Probe(commits[(after + before) // 2], bad - good)
