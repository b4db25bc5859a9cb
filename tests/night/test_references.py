"""Whole nights across which references are lost, restored, accepted and upgraded. The llama.cpp is fake."""

import shutil
from contextlib import closing
from datetime import timedelta

import numpy as np
import pytest

from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.cli.main import main
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.experiments.standalone import carry_out
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.records import Purpose, Status, utc_now
from gpubench_ops.suites.output import suite
from gpubench_ops.suites.output.logits import Logits
from gpubench_ops.warehouse import open_warehouse
from tests.fake_machine import HOST, at_one, stored_results

OK, WRONG, UNCHECKED = Status.OK, Status.WRONG_OUTPUT, Status.NO_RESULT
# Each is far from the others, and better than guessing, so that only a reference tells them apart.
GOOD, CHANGED, WORSE = 6, 1.5, 2.9


class Nights:
    def __init__(self, machine, home, monkeypatch):
        self.machine, self.home, self._monkeypatch = machine, home, monkeypatch
        self.date = utc_now().date() - timedelta(days=9)
        machine.write_config(suites={"output": {"max_kl_divergence": 0.1}}, alerts={"control": False})

    def install(self, sureness, build="0123abc"):
        """The fake's logits, scaled as by a fault."""

        def scaled(path):
            content = bytearray(path.read_bytes())
            rows = np.frombuffer(content, [("head", "<f4", 2), ("codes", "<u2", 16)], offset=20 + 4 * 512)
            rows["head"] = sureness / 65535, -np.log(np.exp(sureness) + 15)
            path.write_bytes(content)
            return Logits(path)

        self._monkeypatch.setattr(suite, "Logits", scaled)
        self.machine._programs(self.machine.folder / "own", build)

    def run(self, *installed):
        self.install(*installed)
        self.date += timedelta(days=1)
        self.machine.run_night(self.date)
        with closing(open_warehouse()) as warehouse:
            follow_up_night(self.machine.config, warehouse, HOST, within_window=False)
        return self.latest().status

    def latest(self, purpose=Purpose.NIGHTLY):
        results = (result for result in stored_results("output") if result.job.purpose is purpose)
        return max(results, key=lambda result: result.finished_at)

    def alerts(self):
        """But for the one that the host has been silent since these past dates."""
        with closing(open_warehouse()) as warehouse, warehouse.reading() as session:
            return tuple(alert for alert in list_alerts(session).alerts if alert.kind != "missing")

    def accept(self):
        (alert,) = self.alerts()
        assert main(["alerts", "accept", str(alert.id)]) == 0

    def lose(self, folder="references"):
        shutil.rmtree(self.home / folder)

    def move_home(self):
        self.home = self.home.with_name(f"{self.home.name}-new")
        self._monkeypatch.setenv("GPUBENCH_HOME", str(self.home))

    def back_up(self):
        path = str(self.machine.folder / "backup.db")
        assert main(["backup", path]) == 0
        return path


@pytest.fixture
def nights(machine, home, monkeypatch):
    return Nights(machine, home, monkeypatch)


def test_after_a_restore_into_an_empty_home_wrong_output_stays_wrong(nights):
    assert [nights.run(GOOD), nights.run(WORSE)] == [OK, WRONG]
    backup, (alert,) = nights.back_up(), nights.alerts()
    nights.move_home()
    assert main(["restore", backup]) == 0
    assert nights.run(WORSE) is WRONG and "KL divergence" in nights.latest().detail
    assert [(one.id, one.state) for one in nights.alerts()] == [(alert.id, "open")]
    assert (nights.run(GOOD), nights.alerts()) == (OK, ())


def test_a_lost_reference_comes_back_only_from_a_build_that_gives_the_good_output(nights):
    nights.run(GOOD)
    nights.lose()
    assert nights.run(WORSE) is WRONG
    assert main(["run", "output", "--model", "qwen"]) == 1
    assert nights.run(GOOD - 1, "4567def") is UNCHECKED and nights.alerts()
    assert not list(nights.home.glob("references/standing/*"))
    assert (nights.run(GOOD, "89abcde"), nights.alerts()) == (OK, ())
    assert nights.run(GOOD - 1, "4567def") is OK


def test_the_control_records_a_lost_reference_for_a_build_with_other_kernels(nights):
    nights.machine.write_config(suites={"output": {}})
    nights.run(GOOD)
    nights.lose()
    nights.machine._programs(nights.machine.folder / "own", "4567def", rounding=0.3)
    summary = nights.machine.run_night(nights.date + timedelta(days=1))
    assert "was lost" in nights.latest(Purpose.CONTROL).facts["reference"]
    assert not summary.failures and nights.latest().facts["reference"].startswith("build 0123abc")


def test_a_night_with_no_warehouse_and_no_reference_begins_nothing_that_lasts(nights):
    nights.run(GOOD)
    nights.lose()
    nights.install(WORSE)
    nights.date += timedelta(days=1)
    config = nights.machine.config
    carry_out(config, plan_night(config, HOST, None, as_of=at_one(nights.date)), spool_folder())
    assert [nights.run(WORSE), nights.run(WORSE), nights.run(GOOD)] == [WRONG, WRONG, OK]


def test_a_renamed_environment_keeps_its_reference(nights):
    nights.run(GOOD)
    nights.machine.environments["mesa"] = nights.machine.environments.pop("radv")
    nights.machine.write_config(suites={"output": {}})
    assert main(["alias", "radv", "mesa"]) == 0
    assert nights.run(WORSE) is WRONG and "in radv" in nights.latest().detail


def test_a_new_model_file_ends_no_alert_until_somebody_accepts_it(nights):
    assert [nights.run(GOOD), nights.run(WORSE)] == [OK, WRONG]
    with (nights.machine.folder / "models/qwen.gguf").open("r+b") as model:
        model.seek(-4, 2)
        model.write(b"anew")
    assert nights.run(WORSE) is UNCHECKED
    assert main(["alerts", "accept", str(max(alert.id for alert in nights.alerts()))]) == 0
    assert (nights.run(WORSE), nights.alerts()) == (OK, ())


def test_a_manual_run_does_not_begin_the_nights_reference(nights):
    nights.install(WORSE)
    assert main(["run", "output", "--model", "qwen"]) == 0
    nights.install(CHANGED)
    assert main(["run", "output", "--model", "qwen"]) == 1
    assert nights.run(GOOD) is OK


@pytest.mark.parametrize("loses_its_file", [False, True])
def test_only_a_person_replaces_a_reference_and_an_old_backup_does_not_undo_that(nights, loses_its_file):
    nights.run(CHANGED)
    backup = nights.back_up()
    assert nights.run(GOOD) is WRONG  # however much better it predicts the text
    nights.accept()
    if loses_its_file:
        nights.lose("references/spare")
    assert (nights.run(GOOD), nights.alerts()) == (OK, ())
    nights.lose()
    assert main(["restore", "--state-only", backup]) == 0
    assert [nights.run(GOOD), nights.run(CHANGED)] == [OK, WRONG]


def test_an_acceptance_covers_the_output_that_was_told_and_no_other(nights):
    assert [nights.run(GOOD), nights.run(WORSE)] == [OK, WRONG]
    nights.accept()
    assert nights.run(CHANGED) is WRONG
    assert [alert.state for alert in nights.alerts()] == ["open"]
    nights.accept()
    assert (nights.run(CHANGED), nights.alerts()) == (OK, ())


def as_release_0_2_0(nights, monkeypatch):
    """Runs a night that frames nothing and stores no more than that release did. Later ones frame the text."""
    with monkeypatch.context() as old:
        old.setattr(suite, "_facts", lambda *_: suite.OutputFacts(reference="itself, as the first"))
        nights.run(GOOD)
    for path in nights.home.rglob("*.npz"):
        with np.load(path) as stored:
            arrays = {k: v for k, v in stored.items() if k not in ("frame", "origin", "acceptances")}
        np.savez(path, **arrays)
    monkeypatch.setattr(suite, "frame_for", lambda *_: "<assistant>")


@pytest.mark.parametrize("is_lost", [False, True])
def test_an_unframed_reference_is_framed_only_by_a_build_that_agrees_with_it(nights, monkeypatch, is_lost):
    as_release_0_2_0(nights, monkeypatch)
    if is_lost:
        nights.lose()
    assert (nights.run(WORSE), nights.latest().facts["frame"]) == (WRONG, "")
    assert (nights.run(GOOD), len(nights.latest().runs), nights.alerts()) == (OK, 4, ())
    assert (nights.run(GOOD), len(nights.latest().runs)) == (OK, 2)
    assert (nights.run(WORSE), nights.latest().facts["frame"]) == (WRONG, "<assistant>")
