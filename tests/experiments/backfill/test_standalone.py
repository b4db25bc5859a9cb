"""`gpubench baseline`, an upgrade and `gpubench backfill`, on a made-up machine."""

import json
from datetime import date, timedelta

import pytest
from sqlalchemy import select

from gpubench_ops.cli.main import main
from gpubench_ops.config import Config
from gpubench_ops.experiments.backfill import standalone
from gpubench_ops.experiments.backfill.last_baseline import keep_baseline, last_baseline
from gpubench_ops.experiments.backfill.standalone import scheduled_at
from gpubench_ops.host.machine import machine_fingerprint
from gpubench_ops.night.host_session import HostSession
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.records import Purpose, utc_now
from gpubench_ops.runner import survey
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.tables.alerts import Message
from tests import made
from tests.experiments.backfill import test_backfill as as_in_airflow
from tests.fake_machine import HOST, stored_results


@pytest.mark.parametrize(
    ("schedule", "start"),
    [
        ("0 1 * * *", "01:00"),
        ("30 22 * * MON-FRI", "22:30"),
        ("15 13,1 * * *", "01:15"),
        ("*/20 2-4 * * *", "02:00"),
        ("45 * * * *", "00:45"),
        ("0 3 * * 6#2", "03:00"),
        ("0 3 L * *", "03:00"),
        ("0 3 31 2 *", "03:00"),  # never comes, which is a way to switch the nights off
        ("@daily", "00:00"),
        ("@weekly", "00:00"),
    ],
)
def test_a_night_starts_at_the_schedules_first_time_of_day(schedule, start):
    config = Config(hosts={"box": {"environments": {"cpu": {}}}}, schedule=schedule, timezone="Europe/Rome")
    assert scheduled_at(config, date(2026, 7, 4)).isoformat() == f"2026-07-04T{start}:00+02:00"


@pytest.fixture
def backfill(machine, capsys):
    """Returns the exit code, the title and the first line."""

    def run(*words):
        capsys.readouterr()
        code = main(["backfill", *words])
        title, _, first, *_ = capsys.readouterr().out.splitlines()
        return code, title.removeprefix("# "), first.strip("*").replace("\\", "")

    return run


def messages():
    with open_warehouse().reading() as session:
        return session.scalars(select(Message.body).order_by(Message.created_at)).all()


def test_each_driver_that_is_tried_is_held_to_the_baseline(machine, backfill):
    assert main(["baseline"]) == 0
    code, _, first = backfill()
    assert code == 3 and first.startswith("Still unknown: radv has not changed since the baseline")

    machine.set_driver("radv", "Mesa 25.2", pp=800)
    no = backfill()
    assert no[:2] == (1, "Driver Mesa 25.2 against Mesa 25.1 on box: 1 worse, 1 undecided")
    assert no[2].startswith("No: radv / qwen, pp8") and no[2].endswith("20.0% worse.")
    calls, sent = len(machine.calls), messages()
    assert backfill() == no and (len(machine.calls), messages()) == (calls, sent)
    assert sent[-1].startswith(no[2]) and backfill("--tolerance", "30")[0] == 0

    machine.set_driver("radv", "Mesa 25.3", pp=800)  # no worse than the one that was refused
    assert backfill()[:2] == (1, "Driver Mesa 25.3 against Mesa 25.1 on box: 1 worse, 1 undecided")
    machine.set_driver("radv", "Mesa 25.4")
    code, _, first = backfill()
    assert code == 0 and first.startswith("Yes: ") and first.endswith("Output was not checked.")
    machine.set_driver("radv", "Mesa 25.1")  # as if the upgrade had been undone
    assert backfill()[0] == 3


@pytest.mark.parametrize(
    ("old", "new", "title"),
    [
        ({"kernel": "6.17"}, {"kernel": "6.18"}, "Kernel 6.18 against 6.17"),
        ({"firmware_mes": "0x80"}, {"firmware_mes": "0x83"}, "Firmware mes 0x83 against 0x80"),
        (
            {"kernel_options": "iommu=pt"},
            {"kernel_options": "amdgpu.x=1 iommu=pt"},
            "Kernel options amdgpu.x=1 against none",
        ),
        (
            {"kernel": "6.17", "firmware_mes": "0x80"},
            {"kernel": "6.18", "firmware_mes": "0x83"},
            "Kernel 6.18 against 6.17, with another firmware",
        ),
    ],
)
def test_any_upgrade_is_measured_and_named(machine, backfill, monkeypatch, old, new, title):
    machine.run_night(made.night(0))
    machine.set_driver("radv", "Mesa 25.2")  # an earlier upgrade, which is not the question
    monkeypatch.setattr(survey, "machine_fingerprint", lambda: machine_fingerprint() | old)
    assert main(["baseline", "--nights", "1"]) == 0
    monkeypatch.setattr(survey, "machine_fingerprint", lambda: machine_fingerprint() | new)
    machine.set_driver("radv", "Mesa 25.2", tg=30)
    assert backfill()[:2] == (1, f"{title} on box: 1 worse, 1 undecided")


def test_days_later_it_takes_the_baselines_dates_and_choice_and_agrees_with_airflow(
    machine, capsys, monkeypatch
):
    today = (utc_now().date() - made.night(0)).days
    machine.add_models("other")
    commits = as_in_airflow.building(
        machine, [today - 5, today], schedule="0 0 * * *", gdn={"pinned": ["qwen"]}
    )
    with monkeypatch.context() as earlier:
        earlier.setattr(standalone, "_last_nights", lambda *_: [made.night(today - 4)])
        assert main(["baseline", "--model", "other"]) == 0
    machine.set_driver("radv", "Mesa 25.2", pp=800)
    capsys.readouterr()
    assert main(["backfill", "--json"]) == 1
    document = json.loads(capsys.readouterr().out)
    assert [(r.job.model.name, r.fingerprint.build) for r in stored_results()] == [("other", commits[0])] * 2
    in_airflow = as_in_airflow.backfill(machine, [today - 4], models=["other"]).model_dump(mode="json")
    assert document | {"made_at": None} == in_airflow | {"made_at": None} and len(messages()) == 1

    keep_baseline(HOST, last_baseline(HOST).replace(taken_at=utc_now() - timedelta(days=31)))
    assert last_baseline(HOST) is None


def test_a_model_that_is_gone_since_the_baseline_is_no_yes(machine, backfill):
    machine.add_models("lost")
    assert main(["baseline", "--nights", "1"]) == 0
    (machine.folder / "models/lost.gguf").unlink()
    machine.set_driver("radv", "Mesa 25.2")
    code, title, first = backfill()
    assert code == 3 and title.endswith("incomplete") and "lost, which no longer runs" in first


def test_with_no_old_result_it_cannot_tell(backfill):
    code, title, first = backfill("--nights", "1")
    assert (code, title) == (
        3,
        "Nothing to compare",
    ) and "no result of these commits on another driver" in first


def test_after_a_fix_that_no_fingerprint_shows_it_measures_again(machine, backfill):
    machine.run_night(made.night(0))
    machine.set_driver("radv", "Mesa 25.2", fault="out_of_memory")
    assert backfill("--nights", "1")[0] == 1
    machine.set_driver("radv", "Mesa 25.2")
    assert (backfill("--nights", "1")[0], backfill("--nights", "1", "--again")[0]) == (1, 0)


def test_it_waits_for_the_night_and_refuses_a_paused_host(machine, backfill, monkeypatch, capsys):
    machine.run_night(made.night(0))
    machine.set_driver("radv", "Mesa 25.2")
    night = HostSession(machine.config, HOST, "night", made.night(1), Purpose.NIGHTLY, spool_folder())
    night.open()
    measured = []
    monkeypatch.setattr(
        standalone, "sleep", lambda _: (measured.append(len(stored_results())), night.close())
    )
    assert backfill("--nights", "1")[0] == 0 and measured == [1] and machine.events[-1] == "after"
    assert main(["pause", "--until", "1h"]) == 0
    assert main(["backfill"]) == 2 and "paused" in capsys.readouterr().err
