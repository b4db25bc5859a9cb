"""Stores and reads the bundles that other people sent."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.records import utc_now
from gpubench_ops.records.bundle import Bundle, Contribution
from gpubench_ops.warehouse.tables.bundles import BundleRow


def store_bundle(session: Session, name: str, bundle: Bundle) -> None:
    """One that is there already takes the new name, and never counts twice."""
    document = bundle.model_dump(mode="json", exclude_defaults=True)
    row = session.get(BundleRow, bundle.id) or BundleRow(
        id=bundle.id, imported_at=utc_now(), document=document
    )
    row.name = name
    session.add(row)


def read_contributions(session: Session, name: str | None = None) -> list[Contribution]:
    """Returns them all, or one contributor's, in the order in which they came."""
    query = select(BundleRow).order_by(BundleRow.imported_at, BundleRow.id)
    rows = session.scalars(query if name is None else query.filter_by(name=name))
    return [Contribution(row.name, Bundle.model_validate(row.document)) for row in rows]


def contributors(session: Session) -> list[str]:
    return sorted(session.scalars(select(BundleRow.name).distinct()))


def delete_bundle(session: Session, bundle: Bundle) -> None:
    if row := session.get(BundleRow, bundle.id):
        session.delete(row)
