"""A stored job means the same after a default has changed."""

import json
import shutil

import pytest
from sqlalchemy import select, true

from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Environment, Gpu, Job, Point, Purpose, Recipe, Result, Run, Source, Telemetry
from gpubench_ops.records.earlier_releases import from_file
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.backup import restore
from gpubench_ops.warehouse.loading import load_plan
from gpubench_ops.warehouse.results import read_results
from gpubench_ops.warehouse.tables.results import PlannedJob
from tests import made
from tests.releases import RELEASES, as_sqlite, show_their_variable

FIRST_RELEASE = RELEASES[0]
GDN = all_suites()["gdn"].settings_type


@pytest.fixture
def change_defaults():
    """Gives a function that changes defaults, as a later release might."""
    changes = [
        (Gpu, "idle_mib", 64),
        (Source, "ref", "main"),
        (Recipe, "timeout_s", 1),
        (Environment, "variant", "new"),
        (Point, "watched", False),
        (Job, "timeout_s", 1),
        (Job, "warm_up", False),
        (GDN, "ubatch", 64),
        (GDN, "samples", 1),
    ]
    usual = [(model, name, model.model_fields[name].default) for model, name, _ in changes]

    def set_defaults(defaults):
        for model, name, value in defaults:
            model.model_fields[name].default = value
        for model in (Gpu, Source, Recipe, Environment, Point, Job, Result, GDN):
            model.model_rebuild(force=True)

    def change():
        set_defaults(changes)
        assert (made.job().timeout_s, made.job().gpu.idle_mib, GDN().ubatch) == (1, 64, 64)

    yield change
    set_defaults(usual)


def meaning(job):
    settings = (
        all_suites()[job.suite].settings_type.model_validate(job.settings) if job.suite == "gdn" else None
    )
    return job.model_dump(), settings and settings.model_dump()


def stored_jobs(warehouse):
    with warehouse.reading() as session:
        jobs = [stored.result.job for stored in read_results(session, true())]
        plans = session.scalars(select(PlannedJob.job).order_by(PlannedJob.id))
        return [*jobs, *map(Job.model_validate, plans)]


@pytest.mark.parametrize("purpose", [Purpose.NIGHTLY, Purpose.IMPORTED])
def test_todays_results_and_plans_keep_their_meaning(warehouse, change_defaults, purpose):
    job = made.job(purpose=purpose, settings=GDN().model_dump(mode="json"))
    made.store(warehouse, [made.result(job, [100])])
    with warehouse.writing() as session:
        load_plan(session, [job], {})
    expected = meaning(job)
    change_defaults()
    assert list(map(meaning, stored_jobs(warehouse))) == [expected] * 2


_NEW_FIELDS = {
    "gpu": {"members", "allows_a_desktop"},
    "revision": {"parent": True, "merged": True, "source": {"project"}},
    "environment": {"programs": True, "place": {"shown"}, "recipe": {"command": True, "source": {"project"}}},
}


def test_the_first_releases_backup_keeps_its_meaning(warehouse, change_defaults, tmp_path, monkeypatch):
    show_their_variable(tmp_path, monkeypatch)
    change_defaults()
    restore(as_sqlite(FIRST_RELEASE, tmp_path / "backup.db"), warehouse)
    jobs = {job.id: job for job in stored_jobs(warehouse)}
    for path in FIRST_RELEASE.glob("results/*/result.json"):
        written = json.loads(path.read_text())["job"]  # a result file has every field but the settings
        read = jobs[written["id"]].model_dump(mode="json", exclude=_NEW_FIELDS)
        for name in written.keys() - {"suite", "settings"}:
            assert read[name] == written[name]
    live = [job for job in jobs.values() if job.suite == "gdn" and job.purpose is not Purpose.IMPORTED]
    assert {(s.ubatch, s.samples) for s in (GDN(**job.settings) for job in live)} == {(512, 5)}


def test_the_first_releases_spool_keeps_its_meaning(change_defaults):
    change_defaults()
    shutil.copytree(FIRST_RELEASE / "results", spool_folder(), dirs_exist_ok=True)
    load_spool(warehouse := open_warehouse())
    nightly = [job for job in stored_jobs(warehouse) if (job.suite, job.purpose) == ("gdn", Purpose.NIGHTLY)]
    assert {(GDN(**job.settings).ubatch, job.timeout_s) for job in nightly} == {(512, 1800)}


def first_release_job(suite, settings):
    names = {"host": "box", "environment": {"name": "radv"}, "model": {"name": "m"}, "suite": suite}
    return from_file(
        Job, json.dumps({**names, "purpose": "nightly", "night": "2026-03-01", "settings": settings})
    )


@pytest.mark.parametrize("suite", ["conv", "gdn", "llama_memory", "load_time", "quantization", "vram_sweep"])
def test_each_suite_still_takes_the_first_releases_settings(suite):
    settings = all_suites()[suite].settings_type.model_validate(first_release_job(suite, {}).settings)
    assert {"repeats", "timeout_s", "pinned"} < settings.model_fields_set


def test_settings_are_filled_in_at_every_depth():
    workloads = {"a": {"command": "a {batch_size}"}, "b": {"batch_sizes": [1, 2, 3]}}
    read = first_release_job("vram_sweep", {"workloads": workloads}).settings["workloads"]
    assert {name: workload["batch_sizes"][-1] for name, workload in read.items()} == {"a": 220, "b": 3}


def test_what_a_stored_run_leaves_out_can_only_be_empty():
    defaults = [
        f.default for model in (Run, Telemetry) for f in model.model_fields.values() if not f.is_required()
    ]
    assert [default for default in defaults if default not in (None, (), {})] == [Telemetry()]
