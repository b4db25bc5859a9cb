"""Reads and adds the steps and acceptances of some histories."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from gpubench_ops.records.change import Change
from gpubench_ops.records.history import Acceptance, Step
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.tables.alerts import LAGGING
from gpubench_ops.warehouse.tables.facts import AcceptanceRow, StepRow, TriageStep
from gpubench_ops.warehouse.tables.results import Series

_IS_WANTED = HISTORY_ID.in_(bindparam("ids"))
_STEPS = select(HISTORY_ID, StepRow).join_from(StepRow, Series).where(_IS_WANTED).order_by(StepRow.id)
_ACCEPTANCES = (
    select(HISTORY_ID, AcceptanceRow)
    .join_from(AcceptanceRow, Series)
    .where(_IS_WANTED, AcceptanceRow.kind != LAGGING)
    .order_by(AcceptanceRow.id)
)
_TAKEN_BACK = select(TriageStep.takes_back).where(TriageStep.takes_back.is_not(None))


def read_steps(session: Session, history_ids: Sequence[int]) -> dict[int, list[Step]]:
    steps = defaultdict(list)
    for id_, row in session.execute(_STEPS, {"ids": history_ids}):
        sides = row.old_build, row.new_build, row.fingerprint_id, row.night
        steps[id_].append(
            Step(*sides, Change.model_validate(row.change), frozenset(row.result_ids), row.first_bad_date)
        )
    return steps


def add_steps(session: Session, series_id: int, steps: Iterable[Step]) -> None:
    session.add_all(
        StepRow(
            series_id=series_id,
            **{name: getattr(step, name) for name in ("old_build", "new_build", "fingerprint_id", "night")},
            change=step.change.model_dump(mode="json"),
            result_ids=sorted(step.result_ids),
        )
        for step in steps
    )


def read_acceptances(session: Session, history_ids: Sequence[int]) -> dict[int, list[Acceptance]]:
    """Returns those that have not been taken back."""
    rows, found = session.execute(_ACCEPTANCES, {"ids": history_ids}).all(), defaultdict(list)
    undoing = session.scalars(_TAKEN_BACK) if rows else ()
    taken_back = {id_ for ids in undoing for id_ in ids or ()}
    for id_, row in (one for one in rows if one[1].id not in taken_back):
        cause = row.kind, row.status, (row.builds[0], row.builds[1]) if row.builds else None, row.machine
        found[id_].append(
            Acceptance(
                row.id, *cause, (row.last_good_date, row.first_bad_date), row.change_pct, row.worst_pct
            )
        )
    return found
