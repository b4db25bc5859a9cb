"""The fault drill: results are counted before and after. Airflow's part is in tests/deployment/test_two_hosts.py."""

import multiprocessing
import os
import shutil
import subprocess
import time
from contextlib import closing

import pytest
from sqlalchemy import text, true

from benchmarks.warehouse.fault_drill import Drill
from gpubench_ops.cli.main import main
from gpubench_ops.experiments import standalone as night
from gpubench_ops.home import write_atomically
from gpubench_ops.night.spool import load_spool, spool_folder, spool_plan, spool_problems
from gpubench_ops.quality import gate
from gpubench_ops.records import Status
from gpubench_ops.warehouse import WarehouseUnavailable, connection, open_warehouse
from gpubench_ops.warehouse.results import read_results
from tests import fake_llama, made
from tests.fake_machine import stored_results
from tests.llama_jobs import IdleGpu, set_gpus
from tests.needs import missing
from tests.releases import every_row
from tests.warehouse_fixtures import Postgres, open_at

WRITERS = 8


def spool(result, folder=None):
    path = (folder or spool_folder()) / result.id / "result.json"
    write_atomically(path, result.model_dump_json())
    return path.parent


def made_results(count):
    return [
        made.result(made.job(number, model=f"model{number % 7}"), [100 + number]) for number in range(count)
    ]


def stored_ids(warehouse):
    with warehouse.reading() as session:
        return [stored.result.id for stored in read_results(session, true())]


def test_sigkill_at_random_moments(warehouse, tmp_path, gdn_model, monkeypatch):
    set_gpus(monkeypatch, IdleGpu())
    warehouse.close()  # a forked process must not share its connection
    outcome = Drill(tmp_path, fake_llama.install(tmp_path / "fake"), gdn_model, "vulkan").run(kills=8, seed=1)
    assert sum(outcome.kills.values()) == 8
    assert outcome.faults == dict.fromkeys(outcome.faults, 0)
    assert outcome.stored_before < outcome.finished == outcome.stored_after


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
@pytest.mark.parametrize("homes", [1, WRITERS])
def test_eight_writers_at_once_on_a_warehouse_that_none_has_made_yet(
    database, homes, tmp_path, request, monkeypatch
):
    url = (
        f"sqlite:///{tmp_path}/shared.db"
        if database == "sqlite"
        else request.getfixturevalue("postgres").new_database()
    )
    monkeypatch.setenv("GPUBENCH_WAREHOUSE", url)
    results = made_results(80)
    gate.quarantine(results[:1])  # imports it once, for all
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(WRITERS)

    def write(number):
        os.environ["GPUBENCH_HOME"] = str(tmp_path / f"home{number % homes}")
        # With several homes, each result is in two spools.
        for result in results[number::WRITERS] + (
            results[(number + 1) % WRITERS :: WRITERS] if homes > 1 else []
        ):
            spool(result)
        together.wait(120)
        load_spool(open_warehouse())

    writers = [fork.Process(target=write, args=[number]) for number in range(WRITERS)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * WRITERS
    with closing(open_warehouse()) as warehouse:
        assert stored_ids(warehouse) == [result.id for result in results]
        rows = every_row(warehouse)
    assert (len(rows["measurements"]), len(rows["series"])) == (80, 7)
    assert not list(tmp_path.glob("home*/spool/*"))


def after_each_job(monkeypatch, act):
    def run_planned(*arguments, real=night.run_planned, **options):
        results = real(*arguments, **options)
        act()
        return results

    monkeypatch.setattr(night, "run_planned", run_planned)


def test_postgresql_stopped_mid_night(machine, monkeypatch, capsys, request):
    server = Postgres()
    request.addfinalizer(server.remove)
    monkeypatch.setenv("GPUBENCH_WAREHOUSE", server.new_database())
    machine.add_models("second", "third")
    assert main(["run"]) == 0
    before = stored_results()
    with monkeypatch.context() as patch:
        stops = [server.stop]
        after_each_job(patch, lambda: stops and stops.pop()())
        assert main(["run"]) == 1
    assert main(["run"]) == 1  # and a whole night without it
    assert "is unavailable" in capsys.readouterr().err
    assert machine.events == ["before", "after"] * 3
    server.start()
    assert main(["check"]) == main(["check"]) == 0
    after = stored_results()
    assert (len(before), len(after), after[:3]) == (3, 9, before)
    assert {result.status for result in after} == {Status.OK}
    assert not list(spool_folder().iterdir())


def test_a_writer_that_falls_silent_does_not_keep_the_others_out(postgres, monkeypatch):
    url = postgres.new_database()
    with closing(open_at(url)) as silent, closing(open_at(url)) as other:
        with pytest.raises(WarehouseUnavailable), silent.writing() as session:
            with monkeypatch.context() as patch:
                patch.setattr(connection, "_TAKE_TURN", connection._TAKE_TURN.replace("15min", "1s"))
                session.execute(text("INSERT INTO aliases VALUES ('host', 'old', 'new')"))
            made.store(other, made_results(1))
        rows = every_row(silent)
    assert (len(rows["results"]), rows["aliases"]) == (1, [])


@pytest.fixture
def small_disk(home):
    home.mkdir(exist_ok=True)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", home], capture_output=True
    ).returncode:
        missing("the right to mount a tmpfs")
    yield home
    subprocess.run(["umount", "--lazy", home], check=True)


def test_a_disk_that_fills_during_a_measurement(small_disk, machine, warehouse, capsys):
    machine.add_models("second")
    assert main(["run"]) == 0
    before, calls = stored_results(), len(machine.calls)
    filler = small_disk / "filler"
    with (machine.folder / "radv.driver").open("a") as driver:
        driver.write(f'case "$*" in *--repetitions*) cat /dev/zero >> {filler} 2> /dev/null;; esac\n')
    capsys.readouterr()
    assert main(["run"]) != 0
    assert "No space left on device" in capsys.readouterr().err
    assert machine.events == ["before", "after"] * 2
    assert len(machine.calls) - calls == calls / 2  # the first job went on; the second was not begun
    filler.unlink()
    load_spool(warehouse)
    after = stored_results()
    assert (len(before), after[:2], [result.status for result in after[2:]]) == (2, before, [Status.OK])
    assert not list(spool_folder().iterdir())
    machine.set_driver("radv", "Mesa 25.1")
    assert main(["run"]) == 0
    assert len(stored_results()) == 5


def test_a_disk_that_is_full_while_loading(small_disk, capsys):
    results = made_results(20)
    assert main(["check"]) == 0
    for result in results:
        spool(result)
    subprocess.run(f"cat /dev/zero > {small_disk}/filler", shell=True, capture_output=True)
    assert main(["check"]) == 1
    assert "is unavailable" in capsys.readouterr().err
    (small_disk / "filler").unlink()
    with closing(open_warehouse()) as warehouse:
        load_spool(warehouse)
        assert stored_ids(warehouse) == [result.id for result in results]


def test_no_bad_entry_holds_up_the_others(warehouse, home):
    good = made_results(3)
    for result in good:
        spool(result)
    unstorable = made.result(made.job(suite_version=2**70), [1])
    spool(unstorable)
    spool_plan([good[0].job], {})
    for name in ("torn/result.json", "killed/job.json", "torn.plan"):
        write_atomically(spool_folder() / name, '{"id": ')
    assert load_spool(warehouse) == good
    assert stored_ids(warehouse) == [result.id for result in good]
    assert len(every_row(warehouse)["planned_jobs"]) == 1
    assert {path.name for path in (home / "unreadable").iterdir()} == {
        "torn",
        "killed",
        "torn.plan",
        unstorable.id,
    }
    assert load_spool(warehouse) == []
    assert len(spool_problems()) == 4
    shutil.rmtree(home / "unreadable")
    assert spool_problems() == []


def test_results_copied_back_into_the_spool_change_nothing(warehouse, home):
    for result in made_results(2):
        spool(result)
    load_spool(warehouse)
    before = every_row(warehouse)
    shutil.copytree(home / "results", spool_folder(), dirs_exist_ok=True)
    assert len(load_spool(warehouse)) == 2
    assert every_row(warehouse) == before


def test_an_attempt_that_never_named_its_job_is_cleared_away_in_time(warehouse):
    for name in ("starting/.reserve", "killed/.reserve", "someones/notes.txt"):
        write_atomically(spool_folder() / name, "")
    for name in ("killed", "someones"):
        os.utime(spool_folder() / name, (time.time() - 7200,) * 2)
    assert load_spool(warehouse) == []
    assert {path.name for path in spool_folder().iterdir()} == {"starting", "someones"}
