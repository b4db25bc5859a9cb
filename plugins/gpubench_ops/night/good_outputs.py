"""Tells each check of output what its case gave when it last passed, and what somebody has accepted since."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.config import Config
from gpubench_ops.records import Job, Purpose, Status
from gpubench_ops.records.good_output import GoodOutput, acceptance_outgrown
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.suites.output.judging import BATCH, DECODE
from gpubench_ops.suites.output.suite import PERPLEXITY, OutputFacts, label_of
from gpubench_ops.warehouse import WarehouseUnavailable, open_warehouse
from gpubench_ops.warehouse.history import read_fingerprint
from gpubench_ops.warehouse.joining import SeriesName, read_aliases
from gpubench_ops.warehouse.loading import series_identity
from gpubench_ops.warehouse.tables.alerts import AlertMember
from gpubench_ops.warehouse.tables.results import MeasurementRow, ResultRow, Series

_RECENT = 60  # results; enough to reach a control that is some weeks old


@dataclass
class _NightlyOutput:
    """One nightly result. Few are asked for more than their status."""

    session: Session
    result: ResultRow
    perplexities: dict[str, float]
    marks: list[str]

    @property
    def is_whole(self) -> bool:
        return self.perplexities.keys() == {BATCH, DECODE}

    @cached_property
    def facts(self) -> OutputFacts:
        return OutputFacts.model_validate(self.result.document["facts"])

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        return read_fingerprint(self.session, self.result.fingerprint_id)

    def had_the_reference_of(self, other: "_NightlyOutput") -> bool:
        """Release 0.2.0 did not store enough to tell."""
        ours, theirs = (
            (one.fingerprint.get("model_hash"), one.facts.replace(reference=None)) for one in (self, other)
        )
        return self is other or (self.facts.text is not None and ours == theirs)


def with_good_outputs(session: Session, jobs: Sequence[Job]) -> list[Job]:
    return [_told(session, job) if all_suites()[job.suite].holds_to_reference else job for job in jobs]


def for_a_manual_run(config: Config, jobs: Sequence[Job]) -> Sequence[Job]:
    """Opens the warehouse only for a check of output, and goes on without one that is down."""
    if any(all_suites()[job.suite].holds_to_reference for job in jobs):
        with (
            suppress(WarehouseUnavailable),
            closing(open_warehouse(config)) as warehouse,
            warehouse.reading() as session,
        ):
            return with_good_outputs(session, jobs)
    return jobs


def _told(session: Session, job: Job) -> Job:
    series = _series_of(session, job)
    outputs = _outputs(session, series)
    passed = [one for one in outputs if one.is_whole and one.result.status == Status.OK]
    passed = [one for one in passed if one.result.case == job.case] or passed
    if accepted := _accepted(session, series, outputs):
        output, acceptance = accepted
        good = _good([output], [*passed, output][0].facts.origin)
        # Release 0.2.0 counted nothing in the file of an output that waits to be accepted.
        good = good.replace(acceptances=good.acceptances + bool(good.text), acceptance=acceptance)
        return job.replace(references=[output.result.job_id, job.case], good_output=good)
    if not passed:
        return job
    origin = passed[0].facts.origin  # a night with no warehouse may have begun another line since

    def latest_first() -> Iterator[_NightlyOutput]:
        return (one for one in reversed(passed) if one.facts.origin == origin)

    latest = next(latest_first())
    alike = takewhile(latest.had_the_reference_of, islice(latest_first(), _RECENT))
    disputed = any(one.result.status == Status.WRONG_OUTPUT for one in outputs[outputs.index(latest) :])
    return job.replace(good_output=_good(list(alike), origin).replace(disputed=disputed))


def _series_of(session: Session, job: Job) -> list[int]:
    """Goes by names, since a case has no series of its own on the night after an alias renames it."""
    aliases = read_aliases(session)

    def case_of(name: SeriesName) -> SeriesName:
        return name.renamed(aliases)._replace(test="", metric="", unit="")

    own = {case_of(SeriesName.of(series_identity(job, point) | {"unit": ""})) for point in job.points}
    rows = session.execute(select(Series.__table__).where(Series.suite == job.suite)).mappings()
    return [row["id"] for row in rows if case_of(SeriesName.of(dict(row))) in own]


def _outputs(session: Session, series: Sequence[int]) -> list[_NightlyOutput]:
    """Returns them oldest first, but for those that somebody has excluded."""
    row = MeasurementRow
    query = (
        select(ResultRow, Series.test, Series.metric, row.value, row.marks)
        .join_from(row, ResultRow)
        .join(Series)
        .where(row.series_id.in_(series), row.excluded.is_(None), ResultRow.purpose == Purpose.NIGHTLY.value)
        .order_by(ResultRow.night, ResultRow.finished_at)
    )
    found: dict[str, _NightlyOutput] = {}
    for result, test, metric, value, marks in session.execute(query):
        output = found.setdefault(result.id, _NightlyOutput(session, result, {}, []))
        output.marks += marks
        if metric == PERPLEXITY.name and value:
            output.perplexities[test] = value
    return list(found.values())


def _accepted(
    session: Session, series: Sequence[int], outputs: Sequence[_NightlyOutput]
) -> tuple[_NightlyOutput, int] | None:
    """Returns the output that an accepted alert told of, with the acceptance's id, until that alert is over."""
    query = (
        select(AlertMember.bad_result_id, AlertMember.acceptance_id)
        .where(AlertMember.series_id.in_(series), AlertMember.acceptance_id.is_not(None))
        .where(AlertMember.status.in_([Status.WRONG_OUTPUT.value, Status.NO_RESULT.value]))
        .where(AlertMember.resolved_date.is_(None), AlertMember.lapsed.is_(None))
        .order_by(AlertMember.acceptance_id.desc())
    )
    places = {one.result.id: at for at, one in enumerate(outputs) if one.is_whole}
    for first_bad, acceptance in session.execute(query):
        if acceptance and first_bad in places:
            first, *later = outputs[places[first_bad] :]
            # An alert that was accepted before has opened again for the output that outgrew that acceptance.
            again = (
                one
                for one in later
                if one.is_whole and acceptance_outgrown(one.marks) in range(1, acceptance)
            )
            return [first, *again][-1], acceptance
    return None


def _good(latest_first: Sequence[_NightlyOutput], origin: str) -> GoodOutput:
    latest, perplexities = latest_first[0], dict[str, tuple[float, float]]()
    for one in latest_first:
        build = one.fingerprint.get("build", "")
        perplexities.setdefault(build, (one.perplexities[BATCH], one.perplexities[DECODE]))
    result, facts = latest.result, latest.facts
    environment = "+".join(filter(None, [result.environment, result.variant]))
    return GoodOutput(
        label=label_of(latest.fingerprint.get("build"), environment, result.night),
        origin=origin,
        acceptances=facts.acceptances,
        case=result.case,
        model_hash=latest.fingerprint.get("model_hash"),
        text=facts.text,
        frame=facts.frame,
        perplexities=list(perplexities.items()),
    )
