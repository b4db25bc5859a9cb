"""Compares two environments of one host today, in interleaved pairs of processes."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpubench_ops.analysis.paired import PairedVerdict, paired_verdict
from gpubench_ops.config import Config
from gpubench_ops.config.validation import suggestion
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.experiments.backfill import findings
from gpubench_ops.experiments.choice import Choice, choose
from gpubench_ops.host.supervisor import cancelled
from gpubench_ops.night.cases import with_revisions
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.running import final_results, run_job
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.quality import gate
from gpubench_ops.records import Job, Point, Purpose, Result, Status, new_id, utc_now
from gpubench_ops.records.verdict import MAX_PAIRS, Comparison, Failure, Side, Verdict
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.verdicts import store_verdict

log = logging.getLogger(__name__)


@dataclass
class _Duel:
    """One case on both sides. A point stays open until it is decided, or a side gives no number for it."""

    old: Job
    new: Job
    open_points: list[Point]
    pairs: dict[Point, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    judged: dict[Point, PairedVerdict] = field(default_factory=dict)
    results: list[tuple[Result, Result]] = field(default_factory=list)
    failures: tuple[list[Failure], list[Failure]] = field(default_factory=lambda: ([], []))
    notes: list[str] = field(default_factory=list)

    def run_pair(self, idle_wait_s: float) -> None:
        sides = [self.old, self.new]
        once = {"repeats": 1, "warm_up": not self.results, "points": tuple(self.open_points)}
        attempts: dict[int, list[Result]] = {}
        for side in random.sample(range(2), 2):
            job = sides[side].replace(**once, id=new_id())
            made = run_job(job, spool_folder(), idle_wait_s=idle_wait_s)
            attempts[side] = [result for result in made if result.job.id == job.id]
            if cancelled.is_set():
                raise JobFailed(Status.CANCELLED, "the comparison was stopped from outside")
        self.results.append((final_results(attempts[0])[0], final_results(attempts[1])[0]))
        held_back = gate.quarantine([*attempts[0], *attempts[1]])
        for point in list(self.open_points):
            self._add(point, [attempts[0], attempts[1]], held_back)

    def _add(
        self, point: Point, sides: Sequence[Sequence[Result]], held_back: dict[tuple[str, int], str]
    ) -> None:
        last_words = [
            [
                (r, m, held_back.get((r.id, at)))
                for r in side
                for at, m in enumerate(r.measurements)
                if m.point == point
            ][-1]
            for side in sides
        ]
        old, new = (None if held else measurement.value for _, measurement, held in last_words)
        if old is not None and new is not None:
            self.pairs[point].append((old, new))
            return
        self.open_points.remove(point)
        for side, (result, measurement, held) in enumerate(last_words):
            if findings.failed(measurement) and (old, new) != (None, None):
                self.failures[side].append(findings.failure_of(result, measurement))
            elif held or measurement.status is not Status.OK:
                self.notes.append(f"{result.job.label} gave no number: {held or measurement.reason}")

    def judge(self, min_change: Callable[[str], float], alpha: float) -> None:
        for point in list(self.open_points):
            self.judged[point] = paired_verdict(
                self.pairs[point], better=point.better, min_change_pct=min_change(point.metric), alpha=alpha
            )
            if self.judged[point].outcome != "undecided":
                self.open_points.remove(point)


def _duels(config: Config, host: str, old: str, new: str, choice: Choice) -> tuple[list[_Duel], list[str]]:
    environments = {environment.label: environment for environment in config.environments(host)}
    for label in (old, new):
        if label not in environments:
            raise InputError(f"{host} has no environment {label!r}; {suggestion(label, environments)}")
    if old == new:
        raise InputError(f"choose two different environments, not {old!r} twice")
    # Any two: also one that the suites' patterns leave out of the night.
    suites = {name: s.replace(environments=("*",)) for name, s in config.suites.items()}
    config, night = config.replace(suites=suites), config.night_of(utc_now())
    both = choice.replace(environments=(old, new))
    chosen = choose(config, host, night, Purpose.MANUAL, both)
    # A case that is pinned on one side only is run on both.
    names = {
        (job.suite, job.model.name, job.part) for job in chosen.jobs if job.environment.label in (old, new)
    }
    widest = {"models": ("*",), "suites": tuple(dict.fromkeys(suite for suite, _, _ in names))}
    everything = choose(config, host, night, Purpose.MANUAL, both.replace(**widest)).jobs if names else []
    jobs = {
        (job.environment.label, job.suite, job.model.name, job.part): job
        for job in with_revisions([j for j in everything if (j.suite, j.model.name, j.part) in names], None)
    }
    duels = []
    for name in sorted(names):
        before, after = jobs.get((old, *name)), jobs.get((new, *name))
        if before and after and (points := [p for p in after.points if p.watched and p in before.points]):
            duels.append(_Duel(before, after, points))
    if not duels:
        raise InputError(
            "\n".join([*chosen.problems, f"{old} and {new} have no case in common for this choice"])
        )
    return duels, chosen.notes


def _comparison(duels: Sequence[_Duel]) -> Comparison:
    pairs = [pair for duel in duels for pair in duel.results]
    sides = [
        Side(
            environment=results[0].job.environment.label,
            driver=next((r.fingerprint.driver for r in results if r.fingerprint.driver), None),
        )
        for results in zip(*pairs, strict=True)
    ]
    return Comparison(
        host=duels[0].new.host,
        old=sides[0],
        new=sides[1],
        changed=findings.differences(pairs),
        changes=tuple(
            findings.change_at(duel.new, point, duel.pairs[point], judged)
            for duel in duels
            for point, judged in duel.judged.items()
        ),
        new_failures=findings.merged(failure for duel in duels for failure in duel.failures[1]),
        mended_failures=findings.merged(failure for duel in duels for failure in duel.failures[0]),
        notes=tuple(dict.fromkeys(note for duel in duels for note in duel.notes)),
        result_ids=tuple(result.id for pair in pairs for result in pair),
    )


def compare_environments(
    config: Config,
    host: str,
    warehouse: Warehouse,
    old: str,
    new: str,
    *,
    suites: Sequence[str] = (),
    models: Sequence[str] = (),
    max_pairs: int = MAX_PAIRS,
) -> Verdict:
    """Measures the pinned cases, or these model patterns, until each point is decided or has `max_pairs`.

    The results and the verdict are stored, and the Markdown is at `findings.report_path(verdict)`.
    """
    if max_pairs < 1:
        raise InputError(f"the number of pairs must be 1 or more, not {max_pairs}")
    duels, notes = _duels(config, host, old, new, Choice(suites=tuple(suites), models=tuple(models)))
    alpha = findings.ALPHA / sum(len(duel.open_points) for duel in duels)
    with host_taken(config, host, Purpose.MANUAL, spool_folder()):
        for duel in duels:
            while duel.open_points and len(duel.results) < max_pairs:
                log.info("Pair %d, with %d points undecided", len(duel.results) + 1, len(duel.open_points))
                duel.run_pair(60 * config.hosts[host].idle_wait_minutes)
                duel.judge(config.alerts.min_change, alpha)
    verdict = Verdict(id=new_id(), kind="pairs", comparisons=(_comparison(duels),), notes=tuple(notes))
    findings.write_report(verdict)
    load_spool(warehouse)
    with warehouse.writing() as session:
        store_verdict(session, verdict)
    return verdict
