"""Gates and publishes a stored collection of shapes, and stores a result that says how that went."""

import logging
from datetime import timedelta
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.home import home
from gpubench_ops.records import Job, Model, Purpose, Result, Status, content_id
from gpubench_ops.suites.conv.publishing import describe, left_out_lines, publish
from gpubench_ops.suites.conv.suite import PUBLISHED, ConvSettings, collection_in
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.loading import load_results
from gpubench_ops.warehouse.results import StoredResult

log = logging.getLogger(__name__)


def dataset_folder(job: Job, settings: ConvSettings) -> Path:
    return settings.out or home() / "datasets" / job.host / job.environment.label / settings.dataset


def store(warehouse: Warehouse, stored: StoredResult, folder: Path) -> None:
    result = stored.result
    collection = collection_in(folder)
    if collection is None or result.job.purpose not in (Purpose.NIGHTLY, Purpose.MANUAL):
        return
    settings = ConvSettings.model_validate(result.job.settings)
    out = dataset_folder(result.job, settings)
    for line in left_out_lines(collection):
        log.warning("%s", line)
    try:
        version = publish(
            warehouse, collection, out, version_id=result.id, allow_shrink=settings.allow_shrink
        )
        shapes, outcome = version.rows_2d + version.rows_3d if version.published else None, describe(version)
    except InputError as error:
        shapes, outcome = None, str(error)
    log.info("%s", outcome)
    if not result.status.is_failure:  # else that result already tells of the same fault
        with warehouse.writing() as session:
            load_results(session, [_publishing_result(result, shapes, outcome)], {})


def _publishing_result(collected: Result, shapes: int | None, outcome: str) -> Result:
    """Returns a second result of the same job, which says how publishing went. Stored results never change."""
    moment = collected.finished_at + timedelta(milliseconds=1)
    # One series whatever the mode, so that a refusal after a change of settings has a good night before it.
    job = collected.job.replace(model=Model(name="datasets"), part="publish", points=(PUBLISHED,))
    measurement = PUBLISHED.measured([[shapes]]) if shapes else PUBLISHED.failed(Status.NO_RESULT, outcome)
    return Result(
        id=content_id(collected.id, "publish"),
        job=job,
        status=measurement.status,
        detail=outcome,
        started_at=moment,
        finished_at=moment,
        fingerprint=collected.fingerprint,
        measurements=(measurement,),
    )
