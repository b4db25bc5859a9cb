"""Stores a version of a convolution dataset."""

from typing import Any

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from gpubench_ops.records import content_id, utc_now
from gpubench_ops.suites.conv.dataset import cells, row_text
from gpubench_ops.suites.conv.records import ConvCollection, ConvShape, ConvVersion
from gpubench_ops.suites.conv.tables import ConvChangeRow, ConvShapeRow, ConvUseRow, ConvVersionRow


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
            }
            for shape, model, precision, way in collection.uses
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
