"""Keeps a backfill's dates until the last one is done, then writes its one verdict and sends its one message."""

from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from gpubench_ops.alerts import outbox
from gpubench_ops.config import Config
from gpubench_ops.experiments.backfill.by_commit import judge_backfill
from gpubench_ops.experiments.backfill.planning import BackfillDate
from gpubench_ops.experiments.backfill.targets import Target
from gpubench_ops.experiments.driver_verdicts import write_report
from gpubench_ops.filelock import lock
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.records import content_id
from gpubench_ops.records.change import Comparison
from gpubench_ops.reports.driver_verdict import driver_verdict_message
from gpubench_ops.reports.links import dashboard_link
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.stored_comparisons import read_comparison, store_comparison
from gpubench_ops.warehouse.tables.comparisons import BackfillDateRow


def open_date(warehouse: Warehouse, run: str, day: BackfillDate) -> None:
    """Airflow reuses a date's run, so this replaces what an unfinished backfill left of it."""
    row = BackfillDateRow(run=run, host=day.host, finished=False, document=day.model_dump(mode="json"))
    with warehouse.writing() as session:
        session.merge(row)
    write_atomically(_kept(run, day.host), day.model_dump_json(), mode=0o600)


def _kept(run: str, host: str) -> Path:
    return state_folder("plans") / f"{content_id(run, host)}.date"  # it goes when its plan does


def revise_date(warehouse: Warehouse, run: str, now: Target) -> None:
    """Makes a job's date wait for a verdict on what the job runs on now, as after a fix to its driver."""
    kept, now = _kept(run, now.job.host), now.without_secrets()
    with lock(state_folder("backfills") / ".revising"):  # each GPU has tasks of its own
        if kept.exists():
            day = BackfillDate.model_validate_json(kept.read_bytes())
            open_date(warehouse, run, day.replace(targets=[one.revised_by(now) for one in day.targets]))


def _judged_in(run: str) -> Path:
    return state_folder("backfills") / f"{content_id(run)}.verdict"


def driver_verdict_of(warehouse: Warehouse, run: str) -> Comparison | None:
    """Returns the last verdict that this run's date went into."""
    if not _judged_in(run).exists():
        return None
    with warehouse.reading() as session:
        return read_comparison(session, _judged_in(run).read_text())


def finish_date(warehouse: Warehouse, run: str) -> dict[str, bool]:
    """Returns each run that waits for a verdict, and whether it is finished."""
    row = BackfillDateRow
    with warehouse.writing() as session:
        session.execute(update(row).where(row.run == run).values(finished=True))
        return {day.run: day.finished for day in session.execute(select(row.run, row.finished))}


def _announce(session: Session, config: Config, verdict: Comparison) -> None:
    """A repeat that measured nothing new gives the same verdict, and no second message."""
    report = write_report(verdict)
    if store_comparison(session, verdict):
        link = dashboard_link(f"verdicts/{verdict.id}", config.alerts.base_url)
        body = f"{driver_verdict_message(verdict)}\nReport: {' or '.join(filter(None, [link, str(report)]))}"
        outbox.enqueue(session, key=f"verdict {verdict.id}", severity="info", title=verdict.title, body=body)


def conclude(
    config: Config, warehouse: Warehouse, dates: Sequence[BackfillDate], tolerance_pct: float | None
) -> Comparison:
    """Closes a backfill that is one process. Its dates never wait in the warehouse, where a night would take them."""
    with warehouse.reading() as session:
        verdict = judge_backfill(session, dates, config.alerts.metric, tolerance_pct)
    with warehouse.writing() as session:
        _announce(session, config, verdict)
    outbox.deliver(warehouse, config.alerts)
    return verdict


def close_backfill(config: Config, warehouse: Warehouse) -> Comparison | None:
    """Judges the dates that wait. None if there are none."""
    with warehouse.reading() as session:
        rows = session.scalars(select(BackfillDateRow)).all()
        dates = [BackfillDate.model_validate(row.document) for row in rows]
        if not dates:
            return None
        verdict = judge_backfill(session, dates, config.alerts.metric)
    with warehouse.writing() as session:
        taken = delete(BackfillDateRow).where(BackfillDateRow.run.in_([row.run for row in rows]))
        # Another run that ended at the same time has them.
        if not session.connection().execute(taken).rowcount:
            return None
        _announce(session, config, verdict)
    for row in rows:
        write_atomically(_judged_in(row.run), str(verdict.id))
    outbox.deliver(warehouse, config.alerts)
    return verdict
