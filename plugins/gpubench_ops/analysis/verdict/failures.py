"""Finds the cause of each stretch in which a series fails."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date

from gpubench_ops.analysis.attribution import cause_of
from gpubench_ops.analysis.verdict.acceptance import with_acceptance
from gpubench_ops.analysis.verdict.evidence import Evidence
from gpubench_ops.analysis.verdict.failing_stretches import (
    ONE_CRASH,
    FailingStretch,
    failure_of,
    find_stretches,
)
from gpubench_ops.analysis.verdict.failure_ending import FailureEnding
from gpubench_ops.analysis.verdict.failure_search import PROBE, PROOF, FailureSearch, Symptom
from gpubench_ops.analysis.verdict.findings import Answer, Ending, Finding, Request, Suspect
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import BY_CHANCE, Trials
from gpubench_ops.records import Status
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.change import Observation
from gpubench_ops.records.commits import short
from gpubench_ops.records.history import Night

MOST_RERUNS = 12  # a night
_SPARED_NIGHTS = 14  # at one process a night, more than it takes to rule out the rarest fault that is called
# A case that is too large or too new for its machine was never expected to run.
_NEVER_FITTED = (Status.OUT_OF_MEMORY, Status.UNSUPPORTED)


def _observed(process: Night) -> Observation:
    return Observation(process.value, failure=failure_of(process))


def find_failures(timeline: Timeline) -> Answer:
    evidence, answer = timeline.evidence, Answer()
    processes, tonight = evidence.processes, evidence.nights[-1]
    if not any(process.failed for process in processes):
        return answer
    stretches, doubtful, score = find_stretches(evidence)
    outcomes = [failure_of(process) for process in processes if process.night == tonight.night]
    is_doubtful = doubtful and any(outcomes) and (outcomes[-1] in BY_CHANCE or score > ONE_CRASH)
    may_be_over = any(s.over is None and s.streak for s in stretches) and outcomes and not outcomes[-1]
    if (is_doubtful or may_be_over) and len(evidence.reruns(tonight)) < MOST_RERUNS:
        answer.requests.append(Request("rerun"))
    for stretch in stretches:
        is_brief = (
            stretch.over is not None and processes[stretch.over].night == processes[stretch.first].night
        )
        if is_brief and stretch.status in BY_CHANCE:
            continue  # the same build has run so often since that it was chance after all
        if finding := _explained(timeline, stretch, answer.requests):
            answer.findings += _with_successors(evidence, finding, stretch.symptom, answer.requests)
    if doubtful and tonight.failed:
        answer.suspect = Suspect(processes[doubtful.first])
    return answer


def _with_successors(
    evidence: Evidence, finding: Finding, symptom: Symptom, requests: list[Request]
) -> Iterator[Finding]:
    """Yields a failure, and each one that took the place of the last with no good night between them."""
    while finding.verified and finding.culprit:
        shown = (one for one in evidence.processes if symptom.is_shown_by(failure_of(one)))
        failed = [one for one in shown if finding.first_bad.night <= one.night <= (finding.over or date.max)]
        trials, parent = _trials_since(evidence, finding), finding.changed["build"][0]
        is_accepted = with_acceptance(finding, evidence).acceptance is not None
        ending = FailureEnding(evidence, trials, symptom, parent, finding.culprit, is_accepted)
        respite = ending.respite(failed)
        requests += ending.requests * (not finding.over)
        if not respite:
            break
        successor = Finding(
            "failure",
            respite.night,
            None,
            finding.evidence,
            changed={"build": (respite.build, str(evidence.build(respite.night)))},
            status=finding.status,
            ending=finding.ending,
        )
        successor, is_good = _with_cause(evidence, successor, symptom, requests)
        if is_good or not (
            successor.by_experiment or _is_no_chance(evidence, symptom, respite.night, failed[-1])
        ):
            break
        how = f"as {short(respite.build)} runs, though a later commit fails again"
        said = finding.first_bad.reason or finding.evidence
        yield replace(finding, evidence=said, ending=Ending(respite.night.night, "fixed", how))
        finding = successor
    yield finding


def _is_no_chance(evidence: Evidence, symptom: Symptom, first: Night, last: Night) -> bool:
    """The failures before a respite say nothing of the builds after it, so those must have enough of their own."""
    since = (one for one in evidence.processes if first.night <= one.night <= last.night)
    return symptom.mark([_observed(one) for one in since], PROBE) == "bad"


def _trials_since(evidence: Evidence, finding: Finding) -> Trials:
    pairs = [(pair, 0) for pair in evidence.pairs if finding.first_bad.night <= pair.night]
    return Trials(pairs, evidence.metric, evidence.min_change)


def _explained(timeline: Timeline, stretch: FailingStretch, requests: list[Request]) -> Finding | None:
    """The stretch may open with a crash by chance, so it begins with the first build that is not shown to be good."""
    processes, found = timeline.evidence.processes, None
    shown = [i for i in range(stretch.first, stretch.over or len(processes)) if processes[i].failed]
    shown = [index for index in shown if stretch.symptom.is_shown_by(failure_of(processes[index]))]
    firsts = list({processes[index].night: index for index in reversed(shown)}.values())[::-1]
    for at in range(len(firsts) if stretch.status in BY_CHANCE else 1):
        if not (
            finding := _finding(
                timeline, stretch, [processes[i] for i in firsts[at:]], firsts[at], processes[shown[-1]]
            )
        ):
            return None
        unexplained = finding
        finding, is_good = _with_cause(timeline.evidence, unexplained, stretch.symptom, requests)
        is_same_build = bool(finding.changed) and "build" not in finding.changed
        if (finding.by_experiment and finding.cause != "code") or is_same_build:
            finding = _from_further_back(timeline.evidence, unexplained, stretch, requests) or finding
        if not (finding.changed or _has_surely_run(processes[: firsts[at]], stretch)):
            finding = _from_anothers_culprit(timeline.evidence, unexplained, stretch, requests) or finding
        if not is_good:
            return finding
        found = found or finding
    # One night's crashes, on a build that its pairs have cleared, were chance.
    return None if stretch.status in BY_CHANCE and len(firsts) == 1 else found


def _finding(
    timeline: Timeline, stretch: FailingStretch, failed: Sequence[Night], first: int, last: Night
) -> Finding | None:
    evidence, is_build = timeline.evidence, stretch.status is Status.BUILD_FAILED
    earlier = [
        one
        for one in evidence.processes[:first]
        if one.value is not None or (is_build and one.status != stretch.status)
    ]
    if not earlier and (stretch.status in _NEVER_FITTED or not evidence.is_live):
        return None
    said = [last.reason or stretch.status]
    if stretch.spares_some:
        said.insert(0, f"{stretch.failures} of {stretch.runs} runs failed")
    if not (earlier or any(one.value is not None for one in evidence.processes)):
        said.insert(0, f"it has never {'passed' if stretch.status is Status.WRONG_OUTPUT else 'run'}")
    # A failed job may end before it knows its driver, so only the nights on which it failed are asked.
    changed = evidence.changes(earlier, failed)
    if not changed.keys() - {"build"} and stretch.status in BY_CHANCE:
        earlier = _before_its_luck(evidence, stretch, first, failed, is_new_build=bool(changed)) or earlier
        changed = evidence.changes(earlier, failed)
    return Finding(
        "failure",
        failed[0],
        earlier[-1] if earlier else None,
        ": ".join(said),
        # Where the build changes every night, only running the old one can blame the code.
        cause=cause_of(changed, code_cleared="build" not in timeline.notable(changed, failed[0].night)),
        changed=changed,
        status=stretch.status.value,
        ending=None
        if stretch.over is None
        else Ending(evidence.processes[stretch.over].night, "fixed", "as it runs again"),
    )


def _before_its_luck(
    evidence: Evidence, stretch: FailingStretch, first: int, failed: Sequence[Night], *, is_new_build: bool
) -> list[Night] | None:
    """What strikes only some runs may have spared the first few. Returns the good runs before what brought it.

    That is an upgrade, if one is so recent, or else the build that fails.
    """
    earlier, since = list(evidence.processes[:first]), list[Observation]()
    before_the_build = None
    for _ in range(_SPARED_NIGHTS):
        if not earlier:
            break
        night = earlier[-1].night
        since += [_observed(one) for one in earlier if one.night == night]
        earlier = [one for one in earlier if one.night < night]
        others = [pair.old for pair in evidence.pairs if pair.night == night]
        since += others * any(one.failure for one in others)  # a build that fails too has met the same fault
        if stretch.lucky.mark(since, PROBE) == "good":
            break
        good = [one for one in earlier if one.value is not None]
        if (changed := evidence.changes(good, failed)).keys() - {"build"}:
            return good
        if changed and not (is_new_build or before_the_build):
            before_the_build = good
    return before_the_build


def _from_further_back(
    evidence: Evidence, finding: Finding, stretch: FailingStretch, requests: list[Request]
) -> Finding | None:
    """The last good build fails now, but may only have been lucky. Blames the code if a surely good one does not."""
    good = [one for one in evidence.processes[: stretch.first] if one.value is not None]
    sure = next((count for count in range(1, len(good)) if stretch.is_ruled_out_by(count, PROBE)), len(good))
    old, new = evidence.build(good[-sure]) if good else None, evidence.build(finding.first_bad)
    lucky, new = finding.changed.get("build", (new, new))
    if not (old and new) or old in (lucky, new):
        return None
    found = _from_build(evidence, replace(finding, last_good=good[-sure]), (old, new), stretch, requests)
    # A build that ran on the old machine, and never does on the new, had no luck: the machine set its fault off.
    return found if lucky != new or stretch.spares_some else None


def _from_build(
    evidence: Evidence,
    finding: Finding,
    builds: tuple[str, str],
    stretch: FailingStretch,
    requests: list[Request],
) -> Finding | None:
    """Takes the older build for the last good one, and returns the finding if their pairs then blame the code."""
    wider = replace(finding, changed=finding.changed | {"build": builds})
    found, _ = _with_cause(evidence, wider, stretch.symptom, requests)
    return found if found.by_experiment and found.cause == "code" else None


def _has_surely_run(earlier: Sequence[Night], stretch: FailingStretch) -> bool:
    return stretch.is_ruled_out_by(sum(one.value is not None for one in earlier), PROBE)


def _from_anothers_culprit(
    evidence: Evidence, finding: Finding, stretch: FailingStretch, requests: list[Request]
) -> Finding | None:
    """A new series has no good build of its own, so it tries the one before each commit that fails others.

    Those that it has been paired with come first, so that its culprit stays when the others' failures have ended.
    """
    if not (new := evidence.build(finding.first_bad)) or evidence.fails_at_any_rate:
        return None
    paired, asked = (pair.old_build for pair in evidence.pairs if pair.new_build == new), len(requests)
    for old in dict.fromkeys([*paired, *evidence.before_standing_failures]):
        if old != new and (found := _from_build(evidence, finding, (old, new), stretch, requests)):
            return found
        if requests[asked:]:
            break
    return None


def _was_chance(evidence: Evidence, finding: Finding, symptom: Symptom, requests: list[Request]) -> bool:
    """Tells whether the first build that failed goes on to run well beside a later one that does not."""
    build = evidence.fingerprints[finding.first_bad.fingerprint_id].get("build")
    later = [p for p in evidence.pairs if p.night > finding.first_bad.night and p.old_build == build]
    new = next((p.new_build for p in later if p.old.value is not None and p.new.value is None), None)
    if not (build and new):
        return False
    pairs = [pair for pair in later if pair.new_build == new]
    before, after = (symptom.mark(side, PROBE) for side in ([p.old for p in pairs], [p.new for p in pairs]))
    if not (before or finding.over) and after in ("bad", None):
        requests.append(Request("check", build, new))
    return before == "good" and after != "good"


def _with_cause(
    evidence: Evidence, finding: Finding, symptom: Symptom, requests: list[Request]
) -> tuple[Finding, bool]:
    """Runs the last good build beside the first bad one, and searches between them if only that one fails.

    Also tells whether that one turns out to be good.
    """
    if "build" not in finding.changed:
        return finding, _was_chance(evidence, finding, symptom, requests)
    (old, new), wanted = finding.changed["build"], [] if finding.over else requests
    trials = _trials_since(evidence, finding)
    bound = PROOF if len(finding.changed) > 1 else PROBE  # a lucky old build would clear the machine
    before, after = (symptom.mark(side, bound) for side in trials.of(old, new).sides)
    cleared = replace(finding, cause=cause_of(finding.changed, code_cleared=True))
    if before == "bad":
        return replace(
            cleared, evidence=f"{finding.evidence}; the last good build fails too", by_experiment=True
        ), False
    if before == "skip" or not (evidence.runs_old_builds and evidence.is_live):
        return finding.unless_contradicted(evidence), False
    symptom = replace(symptom, may_be_common=evidence.fails_at_any_rate)
    is_apart = symptom.sets_apart(trials.of(old, new))
    if after in ("good", "skip") or is_apart is False:
        return cleared, after == "good"
    # Until the old build has run, it may be the code as well as the machine.
    if not (before and after and is_apart):
        wanted.append(Request("check", old, new))
        return replace(finding, cause="unknown"), False
    bisection, commits = Bisection(case="", good=old, bad=new), evidence.ranges.get((old, new))
    finding = replace(finding, cause="code", by_experiment=True, bisection=bisection)
    if commits is None:
        wanted.append(Request("list", old, new))
        return finding, False
    if not commits:
        return replace(
            finding, bisection=bisection.replace(conclusion="there is no git history to search")
        ), False
    search = FailureSearch(commits, trials, symptom, evidence.ranges, evidence.suspects("failure")).run()
    wanted += filter(None, [search.request])
    proof, ends = search.bisection.culprit, search.bisection.narrowed or (old, new)
    culprit = proof or (search.suspect if search.request else None)
    return replace(
        finding,
        changed=finding.changed | {"build": ends},
        culprit=culprit.commit if culprit else None,
        verified=proof is not None,
        bisection=search.bisection,
    ), False
