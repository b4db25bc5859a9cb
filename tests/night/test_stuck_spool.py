"""One entry of the spool that keeps failing holds up nothing else, and stays in view."""

import json
import random
from unittest.mock import Mock

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.errors import InputError
from gpubench_ops.home import write_atomically
from gpubench_ops.night import spool as spooling
from gpubench_ops.night.spool import load_spool, spool_folder, spool_plan, spool_problems
from gpubench_ops.quality import gate
from gpubench_ops.warehouse import open_warehouse
from tests import made
from tests.fake_machine import stored_results


def spool(result):
    write_atomically(spool_folder() / result.id / "result.json", result.model_dump_json())
    return spool_folder() / result.id


def failing_for(bad, function, error=RuntimeError):
    def wrapped(*arguments):
        if bad.id in repr(arguments):
            raise error("made up")
        return function(*arguments)

    return wrapped


@pytest.fixture
def stuck(monkeypatch):
    """The folder of a result whose suite's step after loading raises."""
    step = Mock(side_effect=RuntimeError("made up"))
    monkeypatch.setattr("gpubench_ops.suites.conv.storing.store", step)
    return spool(made.result(made.job(suite="conv", host="other", points=()), [])), step


def test_a_regression_is_confirmed_and_told_past_a_stuck_folder(machine, stuck, webhook, capsys):
    folder, step = stuck
    machine.write_config(alerts={"routes": {"hook": {"url": f"json://{webhook.address}"}}})
    for night in range(4):
        machine.run_night(made.night(night))
    machine.set_driver("radv", "Mesa 25.2", pp=700)
    machine.run_night(made.night(4))
    capsys.readouterr()
    assert main(["check", "--confirm", "--json"]) == 1
    out, err = capsys.readouterr()
    (alert,) = [alert for alert in json.loads(out)["alerts"] if alert["kind"] == "regression"]
    assert (alert["cause"], round(alert["series"][0]["change_pct"])) == ("driver", -30)
    assert "confirmation" in {result.job.purpose for result in stored_results()}
    assert any("pp8" in message["message"] for message in webhook.received)
    (problem,) = spool_problems()
    assert problem == f"{folder} is loaded, but the step after it failed: made up" and problem in err

    step.side_effect = None
    assert [result.id for result in load_spool(open_warehouse())] == [folder.name]
    assert spool_problems() == []


def test_a_night_fails_until_its_stuck_folder_loads(machine, stuck):
    assert main(["run"]) == 1
    stuck[1].side_effect = None
    assert main(["run"]) == 0


@pytest.mark.parametrize("error", [RuntimeError, PermissionError, InputError, RecursionError])
@pytest.mark.parametrize(
    ("module", "name"),
    [(spooling, "close_if_abandoned"), (gate, "quarantine"), (spooling, "logs_in"), (spooling, "_follow_up")],
)
def test_any_error_at_any_stage_holds_up_only_its_own_result(monkeypatch, module, name, error):
    warehouse = open_warehouse()
    first, bad, last = results = [made.result(made.job(number), [100]) for number in range(3)]
    folders = [spool(result) for result in results]
    with monkeypatch.context() as broken:
        broken.setattr(module, name, failing_for(bad, getattr(module, name), error))
        assert load_spool(warehouse) == [first, last]
        assert load_spool(warehouse) == []
        (problem,) = spool_problems()
        assert problem.startswith(str(folders[1])) and problem.endswith("made up")
    assert (load_spool(warehouse), spool_problems()) == ([bad], [])


def test_entries_that_cannot_be_moved_read_or_indexed_hold_up_no_other(warehouse, home):
    good, unmovable = (made.result(made.job(number), [100]) for number in range(2))
    long_id = made.result(made.job(2, id=random.Random(0).randbytes(8000).hex()), [100])
    for result in (good, unmovable, long_id):
        spool(result)
    write_atomically(home / "results" / unmovable.id, "a file where its folder would go")
    (spool_folder() / "folder.plan").mkdir()
    spool_plan([good.job], {})
    is_postgres = warehouse.engine.dialect.name == "postgresql"  # it limits the size of an indexed value
    assert load_spool(warehouse) == ([good] if is_postgres else [good, long_id])
    assert len(spool_problems()) == 2 + is_postgres


def test_a_broken_expectation_is_an_error_and_blames_no_result(home):
    spool(made.result(made.job(), [100]))
    write_atomically(home / "expectations/measurements.yaml", "expectations: [just words]")
    with pytest.raises(InputError, match=r"measurements\.yaml:1"):
        load_spool(open_warehouse())
    assert spool_problems() == []
