"""Gates a collection of convolution shapes, publishes it if it passes, and records the version."""

import hashlib
from pathlib import Path

from gpubench_ops.suites.conv.configs import CONFIG_FILES, render_configs
from gpubench_ops.suites.conv.dataset import DATASET_FILES, read_dataset, render_dataset
from gpubench_ops.suites.conv.folder import DatasetFolder
from gpubench_ops.suites.conv.gate import refusals
from gpubench_ops.suites.conv.miopen import COMMANDS_FILE, render_commands
from gpubench_ops.suites.conv.records import ConvCollection, ConvVersion
from gpubench_ops.suites.conv.tables import ConvVersionRow
from gpubench_ops.suites.conv.versions import store_version
from gpubench_ops.warehouse import Warehouse

_LISTED = 20


def publish(
    warehouse: Warehouse,
    collection: ConvCollection,
    out: Path,
    *,
    version_id: str,
    allow_shrink: bool = False,
) -> ConvVersionRow:
    """Gates a collection, publishes it if it passes, and stores the version. A repeated id changes nothing."""
    folder = DatasetFolder(out.absolute())
    with folder.locked():
        with warehouse.reading() as session:
            if known := session.get(ConvVersionRow, version_id):
                return known
        files = _files(collection)
        shapes, before = collection.shapes, read_dataset(folder.path)
        version = ConvVersion(
            folder=folder.path,
            sha256=hashlib.sha256(b"".join(files[name] for name in DATASET_FILES.values())).hexdigest(),
            rows_2d=sum(shape.ndim == 2 for shape in shapes),
            rows_3d=sum(shape.ndim == 3 for shape in shapes),
            added=tuple(sorted(shapes - before)),
            removed=tuple(sorted(before - shapes)),
            refusals=tuple(refusals(collection, before, allow_shrink=allow_shrink)),
        )
        # Inside the transaction, so that files that could not be written are not on record as published.
        with warehouse.writing() as session:
            row = store_version(session, version_id, version, collection)
            if version.published:
                folder.publish(files)
        return row


def describe(version: ConvVersionRow) -> str:
    if not version.published:
        return f"Refused, and {version.folder} is unchanged: {'. '.join(version.refusals)}"
    return (
        f"Published {version.rows_2d} 2D and {version.rows_3d} 3D shapes in {version.folder} "
        f"({version.added} added, {version.removed} removed, sha256 {version.sha256[:12]})"
    )


def left_out_lines(collection: ConvCollection) -> list[str]:
    problems = [problem for source in collection.sources for problem in source.left_out]
    lines = [f"Left out: {problem}" for problem in problems[:_LISTED]]
    return lines + ([f"Left out: {len(problems) - _LISTED} more"] if len(problems) > _LISTED else [])


def _files(collection: ConvCollection) -> dict[str, bytes]:
    files = {name: render_dataset(collection.uses, ndim) for ndim, name in DATASET_FILES.items()}
    files[COMMANDS_FILE] = render_commands(collection.uses)
    if collection.configs:
        files |= {name: render_configs(collection.configs, ndim) for ndim, name in CONFIG_FILES.items()}
    return files
