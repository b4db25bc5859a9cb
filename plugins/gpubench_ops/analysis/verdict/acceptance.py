"""Gives a finding the stored facts that are about it: an acceptance of that much, or an earlier release's ending."""

from dataclasses import replace
from datetime import date, timedelta

from gpubench_ops.analysis.verdict.evidence import Evidence, brought_in
from gpubench_ops.analysis.verdict.findings import Ending, Finding
from gpubench_ops.analysis.verdict.trials import way_of_failing
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.good_output import acceptance_outgrown
from gpubench_ops.records.history import Acceptance

_MISDATED = timedelta(days=2)  # two releases may date a small step differently


def with_acceptance(finding: Finding, evidence: Evidence) -> Finding:
    covering = (
        accepted.id
        for accepted in reversed(evidence.acceptances)
        if (accepted.kind, way_of_failing(accepted.status)) == (finding.kind, way_of_failing(finding.status))
        and _is_its_cause(accepted, finding, evidence)
        and not _is_beyond(accepted, finding, evidence)
    )
    return replace(finding, acceptance=next(covering, None)) if evidence.acceptances else finding


def with_stored_ending(finding: Finding, evidence: Evidence) -> Finding:
    """A regression that an earlier release measured to be over is not asked about again."""
    ends = (step for step in evidence.steps if step.first_bad and step.change.outcome == "same")
    for step in ends if finding.kind == "regression" and not finding.over else ():
        is_its_own = abs(finding.first_bad.night - (step.first_bad or step.night)) <= _MISDATED
        if finding.cause == "code" and finding.by_experiment:
            builds = step.old_build or "", step.new_build or ""
            is_its_own = lies_between(finding.changed["build"][1], builds, evidence) or (
                is_its_own and lies_between(builds[1], finding.changed["build"], evidence)
            )
        if is_its_own and finding.first_bad.night <= step.night:
            return replace(
                finding, ending=Ending(step.night, "recovered", "as it was measured at its baseline")
            )
    return finding


def _is_its_cause(accepted: Acceptance, finding: Finding, evidence: Evidence) -> bool:
    last_good, first_bad = accepted.nights
    if finding.kind not in ("regression", "improvement"):  # it is accepted for as long as it lasts
        took_over = finding.first_bad.night if finding.builds else date.min  # from another commit's
        began = finding.last_good.night if finding.last_good else took_over
        return began <= first_bad < (finding.over or date.max)
    if finding.cause == "code" and finding.by_experiment:
        return bool(accepted.builds and lies_between(finding.changed["build"][1], accepted.builds, evidence))
    if accepted.machine or finding.machine:
        return bool(accepted.machine.items() & finding.machine.items())
    if accepted.builds != finding.builds:
        return False
    # Nothing that gpubench records has changed, so only its time names it.
    return (
        finding.last_good or finding.first_bad
    ).night <= first_bad and last_good <= finding.first_bad.night


def lies_between(commit: str, ends: tuple[str, str], evidence: Evidence) -> bool:
    if same_commit(commit, ends[1]):
        return True
    for commits in evidence.ranges.values():
        old, new = (next((i for i, c in enumerate(commits) if c.is_at(end)), -1) for end in ends)
        if 0 <= old < new and any(
            same_commit(one.commit, commit) for _, one in brought_in(evidence.ranges, commits[old : new + 1])
        ):
            return True
    return False


def _is_beyond(accepted: Acceptance, finding: Finding, evidence: Evidence) -> bool:
    """Tells whether the finding is proven larger than all that the person's interval allowed."""
    if finding.kind == "failure":  # an output that is not the accepted one either
        return acceptance_outgrown(mark for one in evidence.processes for mark in one.marks) >= accepted.id
    change = finding.change
    if not (change and change.change_pct and accepted.change_pct) or finding.kind == "improvement":
        return False
    least = min(abs(end) for end in (change.change_pct, change.low_pct, change.high_pct) if end is not None)
    margin = evidence.metric.smallest_pct(change.old or 0)
    return least > max(abs(accepted.worst_pct or 0), abs(accepted.change_pct) + margin)
