"""Stores versions of the convolution datasets, and reads them back without the folder that they were published to."""

from typing import Any

from sqlalchemy import Select, func, insert, or_, select
from sqlalchemy.orm import Session, aliased

from gpubench_ops.records import content_id, utc_now
from gpubench_ops.suites.conv.dataset import cells, row_text
from gpubench_ops.suites.conv.records import ConvCollection, ConvShape, ConvUse, ConvVersion
from gpubench_ops.suites.conv.tables import ConvChangeRow, ConvShapeRow, ConvUseRow, ConvVersionRow

ShapeChange = tuple[str, ConvShapeRow]  # added or removed


def store_version(
    session: Session, version_id: str, version: ConvVersion, collection: ConvCollection
) -> ConvVersionRow:
    row = ConvVersionRow(
        id=version_id,
        created_at=utc_now(),
        folder=str(version.folder),
        method=collection.method,
        sha256=version.sha256,
        torch=collection.torch,
        torchvision=collection.torchvision,
        rows_2d=version.rows_2d,
        rows_3d=version.rows_3d,
        added=len(version.added),
        removed=len(version.removed),
        left_out=collection.left_out,
        published=version.published,
        refusals=list(version.refusals),
        uses_id=content_id(collection.uses) if version.published else None,
    )
    session.add(row)
    session.flush()
    if version.published:
        _store_contents(session, row, version, collection)
    return row


def _store_contents(
    session: Session, row: ConvVersionRow, version: ConvVersion, collection: ConvCollection
) -> None:
    ids = {shape: row_text(shape) for shape in (*collection.shapes, *version.removed)}
    known = set(session.scalars(select(ConvShapeRow.id)))
    shapes = [_shape_row(shape, key) for shape, key in ids.items() if key not in known]
    uses = []
    if not session.scalar(select(ConvUseRow.uses_id).filter_by(uses_id=row.uses_id).limit(1)):
        uses = [
            {
                "uses_id": row.uses_id,
                "shape_id": ids[shape],
                "model": model,
                "precision": precision,
                "direction": way,
                "layout": layout,
            }
            for shape, model, precision, way, layout in collection.uses
        ]
    changes = [
        {"version_id": row.id, "shape_id": ids[shape], "change": change}
        for change, changed in (("added", version.added), ("removed", version.removed))
        for shape in changed
    ]
    for table, rows in ((ConvShapeRow, shapes), (ConvUseRow, uses), (ConvChangeRow, changes)):
        if rows:
            session.execute(insert(table), rows)


def _shape_row(shape: ConvShape, key: str) -> dict[str, Any]:
    counts = zip(
        ("ndim", "group_count", "batch_size", "out_channels", "in_channels"), cells(shape), strict=False
    )
    names = ("kernel_size", "input_size", "output_size", "stride", "dilation", "padding")
    sizes = {name: "x".join(map(str, axes)) for name, axes in zip(names, shape[4:], strict=True)}
    return {"id": key, **dict(counts), **sizes}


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
    earlier = aliased(row)
    before = select(earlier.sha256).where(
        earlier.folder == row.folder, earlier.published, earlier.created_at < row.created_at
    )
    # The files also change where only the tests' names do.
    differs = row.sha256 != before.order_by(earlier.created_at.desc()).limit(1).scalar_subquery()
    return (
        query if unchanged_too else query.where(or_(row.added > 0, row.removed > 0, ~row.published, differs))
    )


def stored_changes(session: Session, version: ConvVersionRow) -> list[ShapeChange]:
    """Returns the shapes that a version added to its folder or removed from it."""
    query = select(ConvChangeRow.change, ConvShapeRow).join(ConvShapeRow)
    query = query.where(ConvChangeRow.version_id == version.id).order_by(
        ConvChangeRow.change.desc(), ConvShapeRow.id
    )
    return [(change, shape) for change, shape in session.execute(query)]


def changes_between(session: Session, old: ConvVersionRow, new: ConvVersionRow) -> list[ShapeChange]:
    def only_in(own: ConvVersionRow, other: ConvVersionRow) -> list[ConvShapeRow]:
        has, lacks = (select(ConvUseRow.shape_id).filter_by(uses_id=v.uses_id) for v in (own, other))
        query = select(ConvShapeRow).where(ConvShapeRow.id.in_(has.except_(lacks)))
        return list(session.scalars(query.order_by(ConvShapeRow.id)))

    return [("removed", s) for s in only_in(old, new)] + [("added", s) for s in only_in(new, old)]


def read_uses(session: Session, version: ConvVersionRow) -> list[ConvUse]:
    query = select(ConvUseRow, ConvShapeRow).join(ConvShapeRow).where(ConvUseRow.uses_id == version.uses_id)
    return sorted(
        ConvUse(_shape(shape), use.model, use.precision, use.direction, use.layout)  # type: ignore[arg-type]
        for use, shape in session.execute(query)
    )


def _shape(row: ConvShapeRow) -> ConvShape:
    sizes = (row.kernel_size, row.input_size, row.output_size, row.stride, row.dilation, row.padding)
    channels = (row.out_channels * row.group_count, row.in_channels * row.group_count)
    per_axis = [tuple(map(int, size.split("x"))) for size in sizes]
    return ConvShape(row.group_count, row.batch_size, *channels, *per_axis)
