"""Versions of the convolution datasets, their differences and their files."""

from fastapi import APIRouter, Response
from sqlalchemy.orm import Session

from gpubench_ops.suites.conv import versions
from gpubench_ops.suites.conv.dataset import DATASET_FILES, render_dataset
from gpubench_ops.suites.conv.miopen import COMMANDS_FILE, render_commands
from gpubench_ops.suites.conv.tables import ConvVersionRow
from gpubench_ops.warehouse.paging import page_of, read_page
from gpubench_ops.web.visit import PageNumber, Visiting, download, found

router = APIRouter()

_VERSIONS_OFFERED = 100


def _version(session: Session, version_id: str) -> ConvVersionRow:
    return found(session.get(ConvVersionRow, version_id), "There is no such version.")


def _published(session: Session, version_id: str) -> ConvVersionRow:
    version = _version(session, version_id)
    return found(
        version if version.published else None, "That version was refused, so its rows were not kept."
    )


@router.get("/datasets")
def all_versions(visit: Visiting, unchanged: bool = False, page: PageNumber = 1) -> Response:
    with visit.warehouse.reading() as session:
        return visit.page(
            "dataset_list.html",
            current=versions.current_versions(session),
            listed=read_page(session, versions.find_versions(unchanged_too=unchanged), page),
            unchanged=unchanged,
            files=DATASET_FILES,
            commands_file=COMMANDS_FILE,
        )


@router.get("/datasets/{version_id}")
def one_version(visit: Visiting, version_id: str, against: str = "", page: PageNumber = 1) -> Response:
    with visit.warehouse.reading() as session:
        version = _version(session, version_id)
        if against:
            old, new = _published(session, against), _published(session, version_id)
            changes = versions.changes_between(session, old, new)
        else:
            changes = versions.stored_changes(session, version)
        others = versions.find_versions(unchanged_too=False).where(ConvVersionRow.published)
        return visit.page(
            "dataset.html",
            version=version,
            against=against,
            others=session.scalars(
                others.where(ConvVersionRow.id != version.id).limit(_VERSIONS_OFFERED)
            ).all(),
            added=sum(change == "added" for change, _ in changes),
            listed=page_of(changes, page),
            files=DATASET_FILES,
            commands_file=COMMANDS_FILE,
        )


@router.get("/datasets/{version_id}/{name}")
def file(visit: Visiting, version_id: str, name: str) -> Response:
    with visit.warehouse.reading() as session:
        uses = versions.read_uses(session, _published(session, version_id))
    if name == COMMANDS_FILE:
        return download(render_commands(uses), name, "text/plain")
    ndim = found({known: ndim for ndim, known in DATASET_FILES.items()}.get(name), "There is no such file.")
    return download(render_dataset(uses, ndim), name, "text/csv")
