"""Reads versions of the convolution datasets back, without the folder that they were published to."""

from typing import Any

from sqlalchemy import Select, func, or_, select
from sqlalchemy.orm import Session

from gpubench_ops.suites.conv.records import ConvShape, ConvUse
from gpubench_ops.suites.conv.tables import ConvChangeRow, ConvShapeRow, ConvUseRow, ConvVersionRow

Change = tuple[str, ConvShapeRow]  # added or removed


def current_versions(session: Session) -> list[ConvVersionRow]:
    """Returns each folder's latest published version."""
    row = ConvVersionRow
    age = func.row_number().over(partition_by=row.folder, order_by=row.created_at.desc()).label("age")
    ranked = select(row.id, age).where(row.published).subquery()
    newest = select(ranked.c.id).where(ranked.c.age == 1)
    return list(session.scalars(select(row).where(row.id.in_(newest)).order_by(row.folder)))


def find_versions(*, unchanged_too: bool) -> Select[Any]:
    row = ConvVersionRow
    query = select(row).order_by(row.created_at.desc())
    return query if unchanged_too else query.where(or_(row.added > 0, row.removed > 0, ~row.published))


def stored_changes(session: Session, version: ConvVersionRow) -> list[Change]:
    """Returns the shapes that a version added to its folder or removed from it."""
    query = select(ConvChangeRow.change, ConvShapeRow).join(ConvShapeRow)
    query = query.where(ConvChangeRow.version_id == version.id).order_by(
        ConvChangeRow.change.desc(), ConvShapeRow.id
    )
    return [(change, shape) for change, shape in session.execute(query)]


def changes_between(session: Session, old: ConvVersionRow, new: ConvVersionRow) -> list[Change]:
    def only_in(own: ConvVersionRow, other: ConvVersionRow) -> list[ConvShapeRow]:
        has, lacks = (select(ConvUseRow.shape_id).filter_by(uses_id=v.uses_id) for v in (own, other))
        query = select(ConvShapeRow).where(ConvShapeRow.id.in_(has.except_(lacks)))
        return list(session.scalars(query.order_by(ConvShapeRow.id)))

    return [("removed", s) for s in only_in(old, new)] + [("added", s) for s in only_in(new, old)]


def read_uses(session: Session, version: ConvVersionRow) -> list[ConvUse]:
    query = select(ConvUseRow, ConvShapeRow).join(ConvShapeRow).where(ConvUseRow.uses_id == version.uses_id)
    return sorted(
        ConvUse(_shape(shape), use.model, use.precision, use.direction)  # type: ignore[arg-type]
        for use, shape in session.execute(query)
    )


def _shape(row: ConvShapeRow) -> ConvShape:
    sizes = (row.kernel_size, row.input_size, row.output_size, row.stride, row.dilation, row.padding)
    channels = (row.out_channels * row.group_count, row.in_channels * row.group_count)
    per_axis = [tuple(map(int, size.split("x"))) for size in sizes]
    return ConvShape(row.group_count, row.batch_size, *channels, *per_axis)
