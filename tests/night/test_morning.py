"""What somebody reads after a night. The machine is made up."""

import json
import re
from datetime import timedelta

from gpubench_ops.cli.main import main
from gpubench_ops.night.planning import plan_night
from gpubench_ops.records import utc_now
from tests.fake_machine import HOST, stored_results


def test_a_night_opens_with_what_failed_and_names_its_log(machine, capsys, home):
    machine.add_models("zephyr")
    machine.add_environment("amdvlk")
    machine.set_driver("amdvlk", "AMDVLK 2025", pp=800, fault="device_lost", fault_when="zephyr")
    machine.write_config()
    assert main(["run"]) == 1
    head, progress = capsys.readouterr()
    assert (
        re.findall(r"(?m)^## (\w+)", head) == ["Alerts", "Failed", "Models"] and len(head.splitlines()) < 30
    )
    assert "not been analysed" not in head and "8080" not in head
    assert re.search(r"\| qwen +\| pp8 [^|]*\| 800.00 +\| 1,000 +\|", head)
    assert re.search(r"\| zephyr +\| pp8 [^|]*\| gdn: device lost +\| 1,000", head)
    assert re.findall(r"(?m)^\[(\d)/4, about .* left\]", progress) == list("1234")
    assert progress.count("ok: ") == 3 and "pp8 1,000 tokens/s" in progress
    (report,) = home.glob("reports/*/report.md")
    assert (
        report.read_text().startswith(head.partition("\n\nReport:")[0]) and "# Details" in report.read_text()
    )

    (short_id,) = set(re.findall(r"gpubench show (\w+)", head)) & set(
        re.findall(r"gpubench show (\w+)", progress)
    )
    assert main(["show", short_id]) == 0
    assert "ErrorDeviceLost" in capsys.readouterr().out.rpartition("$ ")[2]
    assert main(["show", "ffffffffff"]) == 2


def test_show_reads_a_result_that_no_warehouse_has(machine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    machine.set_driver("radv", "Mesa", fault="out_of_memory")
    assert main(["run", "gdn", "--out", "out"]) == 1
    short_id = re.search(r"gpubench show (\w+)", capsys.readouterr().out)[1]
    assert main(["show", short_id, "--json"]) == 0
    assert (
        "allocation" in "".join(json.loads(capsys.readouterr().out)["logs"].values()) and not stored_results()
    )


def test_a_night_that_starts_after_its_window_says_so(machine):
    started = utc_now() - timedelta(hours=9)
    plan = plan_night(machine.config, HOST, None, as_of=started, started=started)
    assert not plan.jobs and "window closed at" in plan.notes[0]
