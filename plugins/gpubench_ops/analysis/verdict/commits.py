"""Turns the code's moves into findings: the commits at fault, those that gained, and what became of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from gpubench_ops.analysis.scatter import LARGEST
from gpubench_ops.analysis.verdict.acceptance import with_acceptance, with_stored_ending
from gpubench_ops.analysis.verdict.ending import Endings, Rise, Shortfall
from gpubench_ops.analysis.verdict.evidence import Commit, brought_in, suspects_among
from gpubench_ops.analysis.verdict.findings import Answer, Ending, Finding, Request
from gpubench_ops.analysis.verdict.lasting import ALWAYS_SOUGHT, BELIEVED, builds_after, least_alone
from gpubench_ops.analysis.verdict.moves import Code, Lift, Move
from gpubench_ops.analysis.verdict.search import A_PART, LEAST_SHARE, Search, Span
from gpubench_ops.analysis.verdict.second_proof import proven_again
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import Trial
from gpubench_ops.records.bisection import Bisection

IMPROVEMENT_SHOWN = timedelta(days=14)


@dataclass
class Commits(Answer):
    """`of_machine` has the commits that cost only on a newer machine, each with that machine's first night."""

    of_machine: list[tuple[int, Finding, list[Request]]] = field(default_factory=list)
    lifted: list[Lift] = field(default_factory=list)
    given_back: dict[int, float] = field(default_factory=dict)  # of its regressions, by each night's gains
    needed: list[str] = field(default_factory=list)  # the builds that tell whether its regressions are over

    @property
    def awaits_fix(self) -> bool:
        return bool(self.needed)


def find_commits(code: Code) -> Commits:
    timeline, answer = code.timeline, Commits()
    endings, searches, gains = Endings(code), [], list[Finding]()
    latest_rise = max(
        (move.end for move in code.moves if move.trial.size < 0 and not move.of_machine), default=0
    )
    for move in code.moves:
        endings.follow_machines(until=move.end)
        awaits_fix = bool(endings.open)
        spans, search, requests = _search(code, move, endings)
        found = [
            (span, _finding(timeline, move, span, search)) for span in _not_rebased(spans, search, endings)
        ]
        if move.of_machine:
            _note_of_machine(code, move, found, requests, answer)
            continue
        losses = list[Shortfall]()
        for span, finding in found:
            if finding.kind == "regression":
                losses.append(endings.add(span, finding))
            elif not (awaits_fix or endings.open or finding.provisional) and _is_a_gain(timeline, move, span):
                gains.append(finding)
            if finding.kind == "improvement":
                rise = Rise(span, timeline.index(finding.first_bad.night), move.end, span is found[-1][0])
                endings.follow_rise(rise, ask=move.end >= latest_rise)
        is_recent = timeline.nights[-1].night - timeline.nights[move.end].night <= IMPROVEMENT_SHOWN
        searches.append((requests if move.trial.size > 0 or is_recent else [], losses))
    endings.follow_machines(until=timeline.last)
    answer.requests += endings.requests
    answer.lifted, answer.given_back = endings.lifted, endings.given_back
    for requests, losses in searches:
        if not any(loss.span.searching and loss.finding.ending for loss in losses):
            answer.requests += requests
    answer.findings = [*(loss.finding for loss in endings.losses), *(_until_lost(g, endings) for g in gains)]
    answer.needed = [build for loss in endings.open for build in (loss.span.old.build, loss.span.new.build)]
    return answer


def _search(code: Code, move: Move, endings: Endings) -> tuple[list[Span], Search | None, list[Request]]:
    """A gain is searched while a regression is open, or if it may be the revert of an accepted one.

    Otherwise it is only tried on commits that cost elsewhere.
    """
    timeline, trial = code.timeline, move.trial
    evidence, whole = (
        timeline.evidence,
        Span(Commit(trial.old, trial.old), Commit(trial.new, trial.new), trial),
    )
    commits = evidence.ranges.get((trial.old, trial.new))
    if commits is None:
        return [replace(whole, searching=True)], None, [Request("list", trial.old, trial.new)]
    if not commits:
        return [replace(whole, conclusion=_why_unsearched(timeline, move))], None, []
    suspects, is_loss = evidence.suspects("regression"), trial.size > 0
    culprits = [
        loss.span.new
        for loss in endings.standing
        if not loss.finding.acceptance or any(one.reverts(loss.span.new) for one in commits)
    ]
    if culprits and not is_loss:
        suspects = {one.commit: () for one in commits if any(map(one.reverts, culprits))}
    likely = [build for build in timeline.builds[max(move.onset - 1, 0) : move.onset + 1] if build]
    scatter, only_suspects = code.scatter(move.onset), not (is_loss or culprits)
    floor = min(least_alone(scatter, BELIEVED), LEAST_SHARE * abs(trial.size))
    floor = 0 if trial.metric.repeats_exactly else floor
    search = Search(
        commits,
        timeline.trials,
        evidence.ranges,
        suspects,
        likely,
        floor,
        only_suspects,
        scatter,
        culprits,
        builds_after(timeline, move.end).builds,
        trial.size,
        _across(code, move),
    ).run()
    spans = search.spans
    if not spans:  # several nights prove it together, and these two builds have not yet
        known = (
            one for _, one in suspects_among(evidence.ranges, commits, suspects, trial.change.change_pct)
        )
        spans = [Span(commits[0], commits[-1], trial, searching=True, suspect=next(known, None))]
    spans, requests = proven_again(timeline, move, search, spans)
    return spans, search, [*filter(None, [search.request]), *requests]


def _across(code: Code, move: Move) -> Trial | None:
    """Returns the night's pairs with its control, unless they span another move too."""
    own = code.timeline.against_control(move.end)
    since = code.positions.get(own.old, move.end) if own else move.end
    return own if since <= move.start and not any(since < one.end < move.end for one in code.moves) else None


def _is_a_gain(timeline: Timeline, move: Move, span: Span) -> bool:
    """A small one may be a build's luck. And a new machine may only have slowed the old build."""
    trial = span.trial
    if trial.metric.repeats_exactly:
        return True
    is_upgraded = timeline.machines[max(move.start, 0)] != trial.machine
    is_unfelt = is_upgraded and timeline.is_as_slow(0, move.onset, -move.trial.size)
    least = ALWAYS_SOUGHT if move.trial.size < 0 else LARGEST  # else no night has borne it out
    return -trial.size >= least and not is_unfelt


def _why_unsearched(timeline: Timeline, move: Move) -> str:
    fingerprints = (
        map(timeline.evidence.fingerprints.get, pair.fingerprint_ids) for pair in move.trial.pairs
    )
    if any(
        len({own["libraries"] for own in both if own and "libraries" in own}) > 1 for both in fingerprints
    ):
        return "or in its libraries: the old build does not start with the new ones"
    return "there is no git history to search"


def _not_rebased(spans: list[Span], search: Search | None, endings: Endings) -> list[Span]:
    """After a force-push, a culprit that was only rebased is neither fixed nor new."""
    if not search or all(commit.is_child for commit in search.commits[1:]):
        return spans
    known = {loss.span.new.subject for loss in endings.standing if loss.span.is_culprit}
    rebased = [span for span in spans if span.is_culprit and span.new.subject in known]
    return [span for span in spans if span not in rebased and (span.new.is_child or not rebased)]


def _first_night(timeline: Timeline, move: Move, span: Span, search: Search | None) -> int:
    """Returns the first night whose build has the span."""
    if search is None or (span.trial.new, span.is_culprit) == (move.trial.new, False):
        first = move.onset
        earlier = [c.build for c in search.commits] if search else []
        before = set(earlier[: earlier.index(span.old.build) + 1] if span.old.build in earlier else ())
        return next((i for i in range(first, move.end) if timeline.builds[i] not in before), move.end)
    return _first_with(timeline, move, span.merge or span.new, search)


def _first_with(timeline: Timeline, move: Move, commit: Commit, search: Search) -> int:
    at = next(at for at, one in brought_in(search.ranges, search.commits) if one.build == commit.build)
    later = {one.build for one in search.commits[at:]}
    return next((i for i in range(move.start + 1, move.end) if timeline.builds[i] in later), move.end)


def _last_good(timeline: Timeline, move: Move, span: Span, search: Search | None, first: int) -> int:
    """Returns the night before the first, or an earlier one where a range's nights were not shown to be good."""
    builds = (
        [commit.build for commit in search.commits] if search and span.conclusion and not span.merge else []
    )
    within = builds[builds.index(span.old.build) + 1 :] if span.old.build in builds else []
    for index in range(first - 1, move.start, -1):
        own = timeline.against_control(index)
        is_in_doubt = span.searching and own and _may_have_a_part(own, span.trial.size)
        if timeline.builds[index] not in within and not is_in_doubt:
            return index
    return move.start


def _may_have_a_part(own: Trial, loss: float) -> bool:
    """Of a night's few pairs, the one that shows a large loss may be the one that is no outlier."""
    worst = max(own.differences, default=math.inf)
    return worst > LARGEST or own.size > max(own.sought, min(ALWAYS_SOUGHT, loss * A_PART))


def _finding(timeline: Timeline, move: Move, span: Span, search: Search | None) -> Finding:
    index, trial = _first_night(timeline, move, span, search), span.trial
    good = _last_good(timeline, move, span, search, index)
    if span.suspect and search and not span.is_culprit:  # earlier nights may have had a part of the loss
        index = max(index, _first_with(timeline, move, span.suspect, search))
    what = "pairs of runs, the last good build against the new one"
    if span.is_culprit:
        what = "pairs of runs, the commit against its parent"
    elif any(pair.new_build != trial.new for pair in trial.pairs):
        what = "nightly pairs of runs against the control"
    elif trial.size < 0:
        what = "pairs of runs, the earlier build against the new one"
    if trial.change.method == "turns":
        what = what.replace("pairs of runs", "pairs of llama-servers taking turns")
    culprit = span.new if span.is_culprit else span.suspect if trial.size > 0 else None
    unsearched = Bisection(case="", good=span.old.commit, bad=span.new.commit, conclusion=span.conclusion)
    finding = Finding(
        "regression" if trial.size > 0 else "improvement",
        timeline.nights[index],
        timeline.nights[good] if good >= 0 else None,
        f"{len(trial.differences) or trial.change.pairs or 'Several'} {what}",
        cause="code",
        changed=timeline.changes(index) | {"build": (span.old.commit, span.new.commit)},
        culprit=culprit and culprit.commit,
        verified=span.is_culprit,
        by_experiment=True,
        bisection=None
        if trial.size < 0 and not culprit
        else search.bisection(span)
        if search
        else unsearched,
        change=trial.change,
        provisional=not trial.direction,
    )
    if (
        finding.provisional
        and not culprit
        and trial.may_be_a_mode(timeline.trials.pairs_since(trial.machine))
    ):
        said = f"{finding.evidence}, too few to rule out that a new machine slows some processes"
        finding = replace(finding, evidence=said, cause="unknown", by_experiment=False, bisection=None)
    return with_acceptance(with_stored_ending(finding, timeline.evidence), timeline.evidence)


def _note_of_machine(
    code: Code, move: Move, found: Sequence[tuple[Span, Finding]], requests: list[Request], answer: Commits
) -> None:
    timeline = code.timeline
    nights = range(move.end + 1, timeline.last + 1)
    first = next((index for index in nights if timeline.machines[index] == move.trial.machine), None)
    losses = [finding for _, finding in found if finding.kind == "regression"]
    if first and losses:
        answer.of_machine.append((first, max(losses, key=lambda loss: loss.verified), requests))


def _until_lost(gain: Finding, endings: Endings) -> Finding:
    nights = (loss.finding.first_bad.night for loss in endings.losses)
    lost = next((night for night in nights if night > gain.first_bad.night), None)
    return replace(gain, ending=Ending(lost, "recovered") if lost else None)
