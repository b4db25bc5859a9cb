"""The Verdict: what is wrong with a series and why, as a pure function of its evidence. See docs/detection.md.

Each question has its modules. They read a series' Timeline, and return findings and the runs that they want next.

- Did the code change it? `code` and `control`, with `lasting` for small steps and `unchecked` where pairs are few.
  `calm` spares it the old nights that showed nothing.
- Did the machine change it? `machine`, `control_points` and `history`, which `bookmark` resumes.
- Which commit? `commits`, `search` and `second_proof`. `suspects` tries a commit that is proven on another series.
- Is it over? `ending`.
- Does it fail, always or on some runs? `failing_stretches`, `failures`, `failure_search`, `failure_ending`
  and `modes`.
"""

from dataclasses import dataclass, field, replace
from datetime import date

from gpubench_ops.analysis.verdict.acceptance import with_acceptance
from gpubench_ops.analysis.verdict.bookmark import Bookmark
from gpubench_ops.analysis.verdict.calm import calm_nights
from gpubench_ops.analysis.verdict.code import read_code
from gpubench_ops.analysis.verdict.commits import IMPROVEMENT_SHOWN, Commits, find_commits
from gpubench_ops.analysis.verdict.control import open_checks, plan_control
from gpubench_ops.analysis.verdict.evidence import Evidence
from gpubench_ops.analysis.verdict.failures import find_failures
from gpubench_ops.analysis.verdict.findings import Answer, Ending, Finding
from gpubench_ops.analysis.verdict.limits import Limits, over_budget, quarantined, without_source
from gpubench_ops.analysis.verdict.machine import ask_the_machine
from gpubench_ops.analysis.verdict.modes import find_modes, judge_modes, without_slow
from gpubench_ops.analysis.verdict.moves import Code
from gpubench_ops.analysis.verdict.timeline import Timeline, timeline_of
from gpubench_ops.records.control import ControlPlan
from gpubench_ops.records.history import Step


@dataclass
class Verdict(Answer):
    """`steps` are those that the pairs have just proven, to be stored."""

    steps: list[Step] = field(default_factory=list)
    control_plan: ControlPlan | None = None

    def add(self, answer: Answer) -> None:
        self.findings += answer.findings
        self.requests += answer.requests
        self.suspect = self.suspect or answer.suspect


def judge(evidence: Evidence, limits: Limits = (), bookmark: Bookmark | None = None) -> Verdict:
    """An earlier verdict's `bookmark` only saves time."""
    timeline, verdict, metric = timeline_of(evidence), Verdict(), evidence.metric
    verdict.add(find_failures(timeline))
    verdict.findings += filter(
        None, [quarantined(evidence), without_source(evidence), over_budget(timeline, limits)]
    )
    is_level = metric.watched and not metric.has_limit
    if is_level:
        modes = find_modes(evidence)
        verdict.add(judge_modes(evidence, modes))
        timeline = timeline_of(without_slow(evidence, modes.slow)) if modes.slow else timeline
    verdict.findings = [with_acceptance(finding, evidence) for finding in verdict.findings]
    if timeline.evidence.points and (is_level or metric.has_limit):
        code, commits = (
            _judge_level(timeline, verdict, bookmark or {}) if is_level else (Code(timeline), Commits())
        )
        needed = [
            *commits.needed,
            *(build for request in verdict.requests for build in (request.old, request.new)),
        ]
        verdict.control_plan = plan_control(code, awaits_fix=commits.awaits_fix, needed=needed)
    requests = sorted(verdict.requests, key=lambda request: (request.needs_a_gpu, request.aim == "link"))
    is_excluded = evidence.latest is not evidence.nights[-1]
    verdict.requests = [r for r in requests if evidence.is_live and not (is_excluded and r.aim == "rerun")]
    return verdict


def _judge_level(timeline: Timeline, verdict: Verdict, bookmark: Bookmark) -> tuple[Code, Commits]:
    calm, of_code = calm_nights(timeline, bookmark.get("code"))
    code = read_code(timeline, calm)
    commits = find_commits(code)
    machine = ask_the_machine(code, commits.lifted, commits.given_back, bookmark.get("machine"))
    verdict.bookmark = {"code": of_code, "machine": machine.bookmark}
    for index, commit, requests in commits.of_machine:
        for at, finding in enumerate(machine.findings):
            if finding.first_bad is timeline.nights[index] and finding.kind == "regression":
                machine.findings[at] = replace(
                    finding, bisection=commit.bisection if commit.verified else None
                )
                machine.requests += requests * (not finding.over)
    for answer in (open_checks(code, awaits_fix=commits.awaits_fix), commits, machine):
        answer.requests = [
            one._replace(
                in_turns=one.needs_a_gpu and timeline.trials.wants_turns(*one[1:3], timeline.machine_now)
            )
            for one in answer.requests
        ]
        verdict.add(answer)
    kept = [finding for finding in verdict.findings if not _only_ends_a_regression(finding, verdict.findings)]
    verdict.findings = [_expired(finding, timeline.nights[-1].night) for finding in kept]
    verdict.steps += timeline.trials.new_steps()
    return code, commits


def _only_ends_a_regression(finding: Finding, others: list[Finding]) -> bool:
    began = finding.first_bad.night
    ends = (other.over for other in others if other.kind == "regression" and other.first_bad.night < began)
    return finding.kind == "improvement" and any(
        over and abs(over - began) <= IMPROVEMENT_SHOWN / 2 for over in ends
    )


def _expired(finding: Finding, tonight: date) -> Finding:
    """Ends an improvement that is old news."""
    end = finding.first_bad.night + IMPROVEMENT_SHOWN
    is_old = finding.kind == "improvement" and not finding.over and tonight > end
    return replace(finding, ending=Ending(end, "recovered")) if is_old else finding
