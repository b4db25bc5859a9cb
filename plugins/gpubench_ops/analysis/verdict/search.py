"""Which commit? Finds every one in a range that moved a series, from the pairs so far, and says what to run next."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise

from gpubench_ops.analysis.bisection import CommitMark, Probe, next_step
from gpubench_ops.analysis.scatter import LARGEST, Scatter
from gpubench_ops.analysis.verdict.evidence import (
    Commit,
    Ranges,
    Suspects,
    branch_of,
    count_after_first,
    doublings_apart,
    suspects_among,
)
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.lasting import (
    ALWAYS_SOUGHT,
    BELIEVED,
    STILL_BELIEVED,
    is_located,
    least_alone,
    weigh,
)
from gpubench_ops.analysis.verdict.trials import FEWEST_PAIRS, UNCHANGED, Trial, Trials
from gpubench_ops.records import Purpose
from gpubench_ops.records.bisection import Bisection, BisectionStep

# A probe's log odds and fewest pairs. A wrong turn costs only time, since the proof would fail, so the first round
# is hasty. Each later one goes over the same pairs again, and asks for more.
_ROUNDS = ((3, 1), (6, 3), (10, 6))
NO_CULPRIT = "no single commit could be shown to be at fault"
LEAST_SHARE = 0.45  # of a small step, that its commit must have
# The log odds of a suspect's step against scatter. Low, since it is likelier than not to slow this series too.
_BEYOND_SCATTER = 3.5
A_PART = 0.25  # of a range's loss; a round number
_ONE_IN_TWENTY = 1.645  # standard errors


@dataclass(frozen=True)
class Span:
    """Two commits that are proven to differ."""

    old: Commit
    new: Commit
    trial: Trial
    conclusion: str | None = None  # why it stays a range
    searching: bool = False
    suspect: Commit | None = None  # another series' culprit in it, which this series has not ruled out
    merge: Commit | None = None  # that brought it into the range

    @property
    def is_culprit(self) -> bool:
        return not (self.conclusion or self.searching)


@lru_cache(maxsize=1024)
def shown(trial: Trial, commit: Commit, against: Commit, mark: CommitMark | None) -> BisectionStep:
    """Returns a trial as an alert shows it."""
    change = trial.change if trial.direction else trial.change_or_failure
    return BisectionStep(
        commit=commit.commit,
        against=against.commit,
        subject=commit.subject,
        pairs=tuple((pair.old.value or 0, pair.new.value or 0) for pair in trial.pairs),
        method=trial.method,
        verdict=mark,
        outcome=change.outcome,
        change_pct=change.change_pct,
        low_pct=change.low_pct,
        high_pct=change.high_pct,
        reason=change.why_no_value,
    )


def is_enough_for_a_suspect(trial: Trial, elsewhere_pct: Sequence[float], scatter: Scatter) -> bool:
    """No builds around it vouch for a suspect's step, so a few that happened to be alike must not lower the bar.

    Nor does a loss of quite another size elsewhere.
    """
    odds = _BEYOND_SCATTER if doublings_apart(trial.change.change_pct, elsewhere_pct) <= 1 else STILL_BELIEVED
    return trial.size >= max(one.least_step(odds) for one in (scatter, Scatter()))


def is_shared(commit: Commit, suspects: Suspects) -> bool:
    """Tells whether it is proven on several series. One may be this series itself."""
    return len(suspects.get(commit.commit, ())) > 1


def range_conclusion(commits: Sequence[Commit]) -> str | None:
    """Says why the last of these commits cannot be blamed alone, though none between could be told from it."""
    if not all(commit.is_child for commit in commits[1:]):
        return "the history was rewritten"
    return (
        f"{len(commits) - 1} commits; those between cannot be built or measured" if len(commits) > 2 else None
    )


@dataclass
class Search:
    """`commits` run from one build to another that is proven to differ from it.

    Its spans follow from the proofs alone. `suspects` and `likely` only choose what is measured first: commits
    that may be culprits, and builds on either side of where the change seems to lie. A difference under `floor` is
    a step only if the builds around it bear it out against `scatter`, and so is a small one that is no part of `size`.
    With `only_suspects`, nothing else is measured.
    """

    commits: Sequence[Commit]
    trials: Trials
    ranges: Ranges = field(default_factory=dict)
    suspects: Suspects = field(default_factory=dict)
    likely: Sequence[str] = ()
    floor: float = 0
    only_suspects: bool = False
    scatter: Scatter = field(default_factory=Scatter)
    standing: Sequence[Commit] = ()  # earlier culprits
    later: Sequence[str] = ()  # the builds after the last, which can bear out a small step near it
    size: float = 0  # of the step that the range is believed to hold
    nightly: Trial | None = None  # the night's own pairs across the whole range
    spans: list[Span] = field(default_factory=list)
    request: Request | None = None
    _branches: list["Search"] = field(default_factory=list)
    _in_doubt: Sequence[tuple[int, int]] = ()  # neighbours that differ, until the builds around them have run

    def run(self) -> "Search":
        apart = self._proofs()
        proofs = [
            proof
            for proof in apart
            if (len(apart) == 1 or self._lasts(*proof)) and self._begins_at(*proof, apart)
        ]
        self._in_doubt = [proof for proof in apart if proof not in proofs] if self.request else []
        ends = [0, *(end for proof in proofs for end in proof), len(self.commits) - 1]
        found = [(new, span) for old, new in proofs for span in self._within(old, new)]
        # A revert and a second culprit of the same size would leave the rest of the range looking unchanged.
        for index, commit in enumerate(self.commits):
            if index and any(map(commit.reverts, [*self.standing, *(span.new for _, span in found)])):
                self._ask_while_open(self._trial(index - 1, index), 0, UNCHANGED)
        unmeasured, is_accounted_for = [], self._is_accounted_for([span for _, span in found])
        rests = zip(ends[::2], ends[1::2], strict=True)
        for old, new in (part for rest in rests for part in self._parts(*rest)):
            trial = self._trial(old, new)
            if old < new and self._differ(old, new):
                found.append((new, self._narrow(old, new, trial)))
            elif is_accounted_for and not (trial.pairs or self._suspect(old, new, trial, ask=False)):
                continue
            elif old < new and not self.only_suspects:
                does_not_run = trial.is_spent and len(trial.differences) < FEWEST_PAIRS
                if self._ask_while_open(trial, 0, UNCHANGED) or does_not_run:
                    unmeasured += [old, new]
                elif not (trial.direction > 0 and self._suspect(old, new, trial)):
                    found += [(new, span) for span in self._small_steps(old, new, trial)]
        if found and unmeasured:
            explained = sum(span.trial.size for _, span in found)
            found += self._unexplained(unmeasured[0], unmeasured[-1], explained)
        self.spans = [span for _, span in sorted(found, key=lambda one: one[0])]
        return self

    def bisection(self, span: Span, case: str = "") -> Bisection:
        """Returns the search for one of its spans, as an alert shows it."""
        return Bisection(
            case=case,
            good=self.commits[0].commit,
            bad=self.commits[-1].commit,
            commits=count_after_first(self.commits),
            steps=tuple(step for search in (self, *self._branches) for step in search._probes(span)),
            proof=shown(span.trial, span.new, span.old, "bad") if span.is_culprit else None,
            narrowed=(span.old.commit, span.new.commit),
            conclusion=span.conclusion,
        )

    def _probes(self, span: Span) -> list[BisectionStep]:
        at, steps = {commit.build: index for index, commit in enumerate(self.commits)}, []
        for old, new in ((at[a], at[b]) for a, b in self.trials if a in at and b in at and at[a] < at[b]):
            trial = self._trial(old, new)
            is_nightly = all(pair.purpose == "nightly" for pair in trial.pairs)
            if not (is_nightly or (span.is_culprit and trial is span.trial)):
                mark = self._mark(trial, span.trial.size, *_ROUNDS[0])
                steps.append(shown(trial, self.commits[new], self.commits[old], mark))
        return steps

    def _trial(self, old: int, new: int) -> Trial:
        return self.trials.of(self.commits[old].build, self.commits[new].build)

    def _is_accounted_for(self, spans: Sequence[Span]) -> bool:
        """Tells whether commits that another series searched out leave none of the night's own change over.

        That series pairs the rest of the range, so this one need not.
        """
        nightly = self.nightly
        if not (spans and nightly and nightly.differences and nightly.machine == spans[0].trial.machine):
            return False
        if self.has_halved() or not all(one.is_culprit and one.new.commit in self.suspects for one in spans):
            return False
        left = nightly.size - sum(one.trial.size for one in spans)
        error = math.hypot(nightly.error, *(one.trial.error for one in spans))
        loss = self._loss_sought(nightly)
        gain = loss if self.standing else 2 * loss
        most = min(loss / 2, max(loss, ALWAYS_SOUGHT) - _ONE_IN_TWENTY * error)
        return -max(gain / 2, _ONE_IN_TWENTY * error) < left < most

    def has_halved(self, but_for: str = "") -> bool:
        """Is false where the series only tried the commits that others had found."""
        first, _, *later = (commit.build for commit in self.commits)
        probed = (build for build in later[:-1] if build != but_for and self.trials.machines(first, build))
        probes = (self.trials.of(first, build) for build in probed)
        return any(pair.purpose is Purpose.BISECTION for trial in probes for pair in trial.pairs)

    def _parts(self, old: int, new: int) -> list[tuple[int, int]]:
        """Cuts a range after a proven gain, if that hides a loss in the rest of it."""
        whole = self._trial(old, new)
        if self.floor and whole.differences and not (self.only_suspects or self._differ(old, new)):
            for at in range(new - 1, old, -1):
                if self.trials.machines(self.commits[old].build, self.commits[at].build):
                    gain = self._trial(old, at)
                    if gain.direction < 0 and whole.size - gain.size >= ALWAYS_SOUGHT:
                        return [(old, at), (at, new)]
        return [(old, new)]

    def _differ(self, old: int, new: int) -> bool:
        """The range's step vouches for a small difference of its sign, until a large one is found to explain it."""
        trial = self._trial(old, new)
        if not trial.direction or abs(trial.size) < self.floor:
            return False
        if not self.floor or abs(trial.size) >= (alone := least_alone(self.scatter)):
            return True
        others = (self._trial(a, b) for a, b in self._neighbours() if b <= old or a >= new)
        return self.size * trial.size > 0 and not any(o.direction and abs(o.size) >= alone for o in others)

    def _proofs(self) -> list[tuple[int, int]]:
        return [ends for ends in self._neighbours() if self._differ(*ends) or self._is_as_suspected(*ends)]

    def _neighbours(self) -> list[tuple[int, int]]:
        """Returns those that have been paired. Commits that cannot be measured do not part them."""
        last = len(self.commits) - 1
        usable = [
            i for i, c in enumerate(self.commits) if c.build not in self.trials.broken or i in (0, last)
        ]
        return [
            (old, new)
            for old, new in pairwise(usable)
            if self.trials.machines(self.commits[old].build, self.commits[new].build)
        ]

    def _is_as_suspected(self, old: int, new: int) -> bool:
        if (elsewhere := self.suspects.get(self.commits[new].commit)) is None:
            return False
        trial = self._trial(old, new)
        return trial.direction > 0 and is_enough_for_a_suspect(trial, elsewhere, self.scatter)

    def _lasts(self, old: int, new: int) -> bool:
        """Tells whether the builds around one of several small steps show it too. Until they do, it is no step."""
        size, wider = (
            self._trial(old, new).size,
            self._trial(max(old - 1, 0), min(new + 1, len(self.commits) - 1)),
        )
        if abs(size) > LARGEST or not self.floor:
            return True
        if (mark := self._mark(wider, size, *_ROUNDS[1])) is None:
            self.request = self.request or Request("search", wider.old, wider.new)
        return mark in ("bad", "skip")

    def _begins_at(self, old: int, new: int, proofs: Sequence[tuple[int, int]]) -> bool:
        """Tells whether a step that is too small to vouch for itself begins at this commit, and not at one nearby."""
        alone, proof = least_alone(self.scatter), self._trial(old, new)
        if not self.floor or abs(proof.size) >= alone:
            return True
        if is_shared(self.commits[new], self.suspects) and self._is_as_suspected(old, new):
            return True
        large = [other for other in proofs if abs(self._trial(*other).size) >= alone]
        first = max((end for _, end in large if end <= old), default=0)
        last = min((start for start, _ in large if start >= new), default=len(self.commits) - 1)
        commits = self.commits[first : last + 1]
        suspects = {commit.build for commit in commits if commit.commit in self.suspects}
        found = is_located(self.trials, [commit.build for commit in commits], proof, self.scatter, suspects)
        self.request = self.request or (found if isinstance(found, Request) else None)
        return found is True

    def _unexplained(self, old: int, new: int, explained: float) -> list[tuple[int, Span]]:
        """Keeps a loss that the culprits so far do not account for in sight, until its own pairs have run."""
        rest, ends = self._trial(0, -1).less(explained), (self.commits[old], self.commits[new])
        rest = replace(rest, old=ends[0].build, new=ends[1].build)
        return [(new, Span(*ends, rest, searching=True))] * (
            rest.is_plain and rest.size > least_alone(self.scatter)
        )

    def _small_steps(self, old: int, new: int, whole: Trial) -> list[Span]:
        """Searches what is left of a range, if it differs by less than two builds alone could vouch for."""
        if not whole.direction or abs(whole.size) < self.floor / 2 or (whole.size < 0 and not self.standing):
            return []
        commits, later = self.commits[old : new + 1], self.later if new == len(self.commits) - 1 else ()
        builds = [*(commit.build for commit in commits), *later]
        found = weigh(self.trials, whole, builds, self.scatter, searched=True)
        # Next to a large step, there may be no more builds to ask. A revert then proves it a second time.
        is_cornered = found and not found.probe and whole.size >= least_alone(self.scatter)
        if not found or found.odds < (STILL_BELIEVED if is_cornered else BELIEVED):
            self.request = self.request or (found.probe if found and found.odds > 0 else None)
            return []
        floor = LEAST_SHARE * abs(whole.size)
        return self._run(replace(self, commits=commits, floor=floor, later=later, size=whole.size)).spans

    def _run(self, part: "Search") -> "Search":
        inner = replace(part, nightly=None, spans=[], request=None, _branches=[]).run()
        self._branches.append(inner)
        self.request = self.request or inner.request
        return inner

    def _within(self, old: int, new: int) -> list[Span]:
        """Returns two neighbours as a span, or for a merge the spans of the branch that it merges."""
        parent, commit = self.commits[old], self.commits[new]
        whole = Span(parent, commit, self._trial(old, new), range_conclusion(self.commits[old : new + 1]))
        if not (commit.merged and whole.is_culprit):
            return [whole]
        if (branch := branch_of(self.ranges, parent, commit)) is None:
            self.request = self.request or Request("list", parent.commit, commit.merged)
            return [replace(whole, searching=True)]
        if len(branch) < 2:
            return [whole]
        inner = self._run(replace(self, commits=branch, only_suspects=False, later=(), size=whole.trial.size))
        if inner.request:
            suspect = next((span.new if span.is_culprit else span.suspect for span in inner.spans), None)
            return [
                replace(whole, searching=True, suspect=suspect or self._suspect(old, new, whole.trial, False))
            ]
        # If the branch does no such thing by itself, it is the merge that does.
        return [replace(span, merge=commit) for span in inner.spans] or [whole]

    def _loss_sought(self, trial: Trial, size: float = 0) -> float:
        return max(trial.sought, abs(size) / 2 if size else min(1.5 * self.floor, ALWAYS_SOUGHT))

    def _ask_while_open(self, trial: Trial, size: float, bound: float) -> bool:
        """Asks for pairs until the builds are proven to differ, or do not by half of `size`. Says if it asked."""
        loss = self._loss_sought(trial, size)
        if is_open := trial.is_open(loss, 2 * loss if size > 0 else loss, bound):
            self.request = self.request or Request("search", trial.old, trial.new, trial.lacking(loss, bound))
        return is_open

    def _suspects_in(self, old: int, new: int, whole: Trial) -> Iterator[tuple[Commit, tuple[int, int]]]:
        """Yields them likeliest first, each with the positions of its parent and itself."""
        commits = self.commits[old : new + 1]
        for index, commit in suspects_among(self.ranges, commits, self.suspects, whole.change.change_pct):
            yield commit, (old + index - 1, old + index)

    def _suspect(self, old: int, new: int, whole: Trial, ask: bool = True) -> Commit | None:
        """Returns the likeliest suspect that is not ruled out, and asks for its pairs."""
        for commit, ends in self._suspects_in(old, new, whole):
            is_in_doubt = ends in self._in_doubt and self._trial(*ends).direction > 0
            if not ask or is_in_doubt or self._ask_while_open(self._trial(*ends), whole.size, UNCHANGED):
                return commit
        return None

    def _narrow(self, old: int, new: int, whole: Trial) -> Span:
        """Goes on with the search between two commits that differ, and have no proven culprit between them."""
        ends = self.commits[old], self.commits[new]
        if (suspect := self._suspect(old, new, whole)) or self.only_suspects:
            return Span(*ends, whole, searching=True, suspect=suspect)
        builds = [commit.build for commit in self.commits[old : new + 1]]
        for bound, fewest in _ROUNDS:
            marks: dict[str, CommitMark] = dict.fromkeys(
                self.trials.broken.intersection(builds[1:-1]), "skip"
            )
            for build in builds[1:-1]:
                if build not in marks and self.trials.machines(builds[0], build):
                    mark = self._mark(self.trials.of(builds[0], build), whole.size, bound, fewest)
                    marks |= {build: mark} if mark else {}
            found = next_step(builds, marks, self.likely)
            if isinstance(found, Probe):
                probe = Request("search", builds[0], found.commit, may_go_ahead=whole.size > 0)
                self.request = self.request or probe
                return Span(*ends, whole, searching=True)
            if self._ask_while_open(self.trials.of(found.good, found.bad), whole.size, bound):
                return Span(*ends, whole, searching=True)
        return Span(*ends, whole, NO_CULPRIT, suspect=self._likeliest(old, new, whole))

    def _likeliest(self, old: int, new: int, whole: Trial) -> Commit | None:
        """Returns a suspect that has a part of a loss which is too small to place among builds that differ."""
        for commit, ends in self._suspects_in(old, new, whole):
            own = self._trial(*ends)
            if own.differences and 0 < whole.size * A_PART <= own.size and whole.size - own.size < LARGEST:
                return commit
        return None

    def _mark(self, trial: Trial, size: float, bound: float, fewest: int) -> CommitMark | None:
        """Says whether the new build has at least half of a change. None while more pairs are needed."""
        odds, count = trial.log_odds(size), len(trial.differences)
        # A commit that has just half of it would never be decided, and either side of it has a culprit.
        if trial.direction or count >= 2 * bound or (count >= fewest and abs(odds) >= bound):
            return "bad" if odds > 0 else "good"
        return "skip" if trial.is_spent else None
