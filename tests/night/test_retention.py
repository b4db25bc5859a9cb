import json
import os
import time
from datetime import timedelta

import pytest
from sqlalchemy import select, true

from gpubench_ops.alerts.triage import accept
from gpubench_ops.cli.main import main
from gpubench_ops.config.schema import RetentionConfig
from gpubench_ops.experiments.standalone import run_night
from gpubench_ops.home import home, write_atomically
from gpubench_ops.host import locks
from gpubench_ops.llama.build.cache import Build
from gpubench_ops.night.retention import prune
from gpubench_ops.records import Place, Purpose, Run, Status, Telemetry, utc_now
from gpubench_ops.records.result import TracePoint
from gpubench_ops.warehouse.loading import load_results
from gpubench_ops.warehouse.results import read_results
from gpubench_ops.warehouse.tables.results import LogRow
from tests import made
from tests.alerts.histories import checked, noisy
from tests.fake_machine import HOST

RUN = Run(
    label="bench",
    status=Status.OK,
    log="bench.log",
    telemetry=Telemetry(peak_vram_mib=900, trace=[TracePoint(at_s=0, vram_mib=900)]),
)
TODAY = (utc_now().date() - made.FIRST_NIGHT).days


def old_file(name, days, content="old"):
    write_atomically(home() / name, content)
    then = time.time() - days * 86400
    for path in (home() / name, (home() / name).parent):
        os.utime(path, (then, then))
    return home() / name


def old_build(commit, days):
    build = Build(commit=commit, options="", toolchain="", bin_dir="bin", build_s=1)
    old_file(f"builds/snapshots/{commit}.tar.gz", 400)
    old_file(f"builds/done/key-of-{commit}/build.json", days, build.model_dump_json())


def builds():
    done = {path.name.removeprefix("key-of-") for path in home().glob("builds/done/*")}
    assert {path.name.removesuffix(".tar.gz") for path in home().glob("builds/snapshots/*")} == done
    return done


def measured(warehouse, days_ago, value=1000, *, build=None, **job):
    result = made.result(
        made.job(TODAY - days_ago, **job), [value], runs=[RUN], fingerprint={"build": build} if build else {}
    )
    with warehouse.writing() as session:
        load_results(session, [result], {}, lambda result: {"bench.log": b"text"})
    old_file(f"results/{result.id}/bench.log", days_ago)
    return result.id


def kept(warehouse):
    """The results that have a log, a trace and a folder."""
    with warehouse.reading() as session:
        results = [stored.result for stored in read_results(session, true())]
        logs = set(session.scalars(select(LogRow.result_id)))
    assert all(result.measurements and result.runs[0].telemetry.peak_vram_mib == 900 for result in results)
    traces = {result.id for result in results if result.runs[0].telemetry.trace}
    return logs, traces, {path.name for path in home().glob("results/*")}


def test_each_kind_goes_at_its_own_age_and_a_dry_run_only_counts(warehouse, capsys):
    _, middling, new = (measured(warehouse, days) for days in (92, 32, 28))
    imported = measured(warehouse, 500, purpose=Purpose.IMPORTED)
    before = kept(warehouse)
    counts = {"logs": 1, "traces": 2, "result_folders": 2, "builds": 0, "other_files": 0}
    assert main(["prune", "--dry-run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"dry_run": True, **counts}
    assert kept(warehouse) == before
    assert dict(prune(RetentionConfig(), warehouse)) == counts
    assert kept(warehouse) == ({middling, new, imported}, {new, imported}, {middling, new})
    assert not any(dict(prune(RetentionConfig(), warehouse)).values())


@pytest.mark.parametrize("bad", [400, Status.CRASHED])
def test_an_open_alert_keeps_its_evidence_until_it_is_closed(warehouse, bad):
    values = [*noisy(1000, 20), *[bad] * 6]
    ids = [measured(warehouse, 200 - n, value, build=f"commit{n:02}") for n, value in enumerate(values)]
    unrelated = measured(warehouse, 175, model="another")
    for number in range(len(values)):
        old_build(f"commit{number:02}", 100)
    (alert,) = checked(warehouse, now=utc_now() - timedelta(days=175)).alerts
    prune(RetentionConfig(), warehouse)
    for still_there in kept(warehouse):
        assert still_there == set(ids[19:]) and unrelated not in still_there
    assert {"commit19", "commit24", "commit25"} <= builds() and "commit16" not in builds()
    with warehouse.writing() as session:
        accept(session, alert.id)
    prune(RetentionConfig(), warehouse)
    assert kept(warehouse) == ({ids[-1]},) * 3  # its cause is still to be looked for
    assert "commit25" in builds() and len(builds()) <= 6  # the rest could be the next night's control


def test_the_only_copy_of_a_result_is_never_pruned(warehouse):
    files = [old_file(f"{folder}/abc/result.json", 900) for folder in ("results", "spool", "unreadable")]
    prune(RetentionConfig(), warehouse)
    assert all(path.exists() for path in files)


def test_builds_go_by_their_last_use_and_never_under_a_job(warehouse):
    old_build("unused", 31)
    old_build("used", 29)
    with locks.hold(["0000:01:00.0"], whole_host=False, place=Place()):
        assert prune(RetentionConfig(), warehouse).builds == 0
    assert builds() == {"unused", "used"}
    prune(RetentionConfig(), warehouse)
    assert builds() == {"used"}


def test_links_are_not_followed(warehouse, tmp_path):
    theirs = old_file("theirs/model.gguf", 900)
    link = old_file("scratch/killed/log", 3).with_name("link")
    link.symlink_to(theirs.parent)
    for path in (link, link.parent):
        os.utime(path, (0, 0), follow_symlinks=False)
    assert prune(RetentionConfig(), warehouse).other_files == 1
    assert theirs.exists() and not link.parent.exists()


def test_a_night_prunes_by_itself(machine):
    old, young = old_file("reports/old/report.md", 8), old_file("reports/young/report.md", 6)
    task_log = old_file("airflow/logs/dag_id=gpubench_nightly/run_id=old/attempt=1.log", 8)
    run_night(machine.write_config(retention={"logs_days": 7}), HOST)
    assert (old.exists(), task_log.exists(), young.exists()) == (False, False, True)
