"""The Verdict: what is wrong with a series and why, as a pure function of its evidence. See docs/detection.md."""

import math
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import NamedTuple

from gpubench_ops.analysis.scale import worse_sign
from gpubench_ops.analysis.verdict.code import Code
from gpubench_ops.analysis.verdict.commits import Commits
from gpubench_ops.analysis.verdict.evidence import Evidence, Finding, Request
from gpubench_ops.analysis.verdict.failures import Failures
from gpubench_ops.analysis.verdict.limits import Limits, over_budget, quarantined, without_source
from gpubench_ops.analysis.verdict.machine import Machine, Suspicion
from gpubench_ops.records.control import Outlook
from gpubench_ops.records.history import Night

_IMPROVEMENT_SHOWN = timedelta(days=14)
_MEND_SLACK = timedelta(days=7)


class Suspect(NamedTuple):
    """Something that looks wrong, and is not to be told to anyone yet."""

    first_bad: Night
    change_pct: float | None = None


@dataclass
class Verdict:
    """`findings` has those that are over too. `requests` are in the order in which to measure them."""

    findings: list[Finding] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    suspect: Suspect | None = None
    outlook: Outlook | None = None


def judge(evidence: Evidence, limits: Limits = ()) -> Verdict:
    failures = Failures(evidence)
    troubles = filter(None, [quarantined(evidence), without_source(evidence), over_budget(evidence, limits)])
    verdict = Verdict(
        [*failures.findings, *troubles], failures.requests, failures.suspect and Suspect(failures.suspect)
    )
    if evidence.metric.has_limit and evidence.points:
        needed = [build for request in verdict.requests for build in (request.old, request.new)]
        verdict.outlook = Code(evidence).outlook(mending=False, needed=needed)
    elif evidence.metric.watched and evidence.points:
        _judge_level(evidence, verdict)
    verdict.requests.sort(key=lambda request: request.aim == "link")
    if not evidence.is_live:
        verdict.requests.clear()
    return verdict


def _judge_level(evidence: Evidence, verdict: Verdict) -> None:
    code = Code(evidence)
    commits = Commits(code)
    mending = bool(commits.standing)
    suspects = code.suspects(mending=mending)
    move, suspicion = code.unchecked_move(mending=mending), None
    requests = [*commits.requests, *code.requests(suspected=bool(suspects or move), mending=mending)]
    if move:
        commits.add(move)
    elif suspects:
        for index in suspects:
            commits.effects[index] += code.unexpected(index)
        suspicion = Suspicion(suspects[0], code.unexpected(suspects[-1]))

    machine = Machine(code, code.with_nightly_effects(commits.effects, [*code.moves, *filter(None, [move])]))
    unchecked = machine.unchecked()
    if not suspects and (recent := machine.suspicion()):
        cleared = code.clears(recent.first, len(code.points) - 1, recent.size)
        # The control has already had its say on the code.
        if isinstance(cleared, Request) and not code.has_pairs(len(code.points) - 1):
            requests.append(cleared)
        suspicion = recent
    suspicion = suspicion or next((step for step, _ in unchecked), None)

    findings = [*commits.findings(), *machine.findings()]
    verdict.findings += [_expired(finding, findings, evidence) for finding in findings]
    verdict.requests += [*requests, *(request for _, request in unchecked), *machine.requests]
    if (
        suspicion
        and suspicion.size > 0
        and not any(f.first_bad is code.points[suspicion.first] for f in findings)
    ):
        change_pct = 100 * math.expm1(min(worse_sign(evidence.metric.better) * suspicion.size, 100))
        verdict.suspect = verdict.suspect or Suspect(code.points[suspicion.first], change_pct)
    needed = [cause.baseline for cause in commits.standing]
    needed += [build for request in verdict.requests for build in (request.old, request.new)]
    verdict.outlook = code.outlook(mending=mending, needed=needed)


def _expired(finding: Finding, others: list[Finding], evidence: Evidence) -> Finding:
    """Ends an improvement that is old news, or that is only the end of a regression."""
    if finding.kind != "improvement" or finding.over:
        return finding
    began, tonight = finding.first_bad.night, evidence.nights[-1].night
    regressions = (other for other in others if other.kind == "regression" and other.first_bad.night < began)
    is_mend = any(
        not other.by_experiment and (other.over is None or abs(other.over - began) <= _MEND_SLACK)
        for other in regressions
    )
    return replace(finding, over=tonight) if is_mend or tonight - began > _IMPROVEMENT_SHOWN else finding
