"""Whole nights between which model files are renamed, swapped and copied."""

import json
import shutil
from datetime import timedelta

import pytest
from sqlalchemy import select

from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.cli.main import main
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.night.planning import plan_night
from gpubench_ops.records import Purpose, Status, utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.history import HISTORY_ID
from tests.fake_machine import HOST, at_one, stored_results


class Nights:
    def __init__(self, machine):
        self.machine, self.models = machine, machine.folder / "models"
        self.date, self.warehouse = utc_now().date() - timedelta(days=4), open_warehouse()

    def rename(self, *names):
        for old, new in zip(names[::2], names[1::2], strict=True):
            (self.models / f"{old}.gguf").rename(self.models / f"{new}.gguf")

    def run(self):
        self.date += timedelta(days=1)
        summary = self.machine.run_night(self.date)
        follow_up_night(self.machine.config, self.warehouse, HOST, within_window=False)
        return summary

    def run_well(self):
        """Returns the file that was measured under each name."""
        summary = self.run()
        assert (list(summary.failures), list(summary.missing), summary.plan.problems) == ([], [], ())
        assert self.alerts() == ()
        return {job.model.name: job.model.path.stem for job in summary.plan.jobs}

    def next_plan(self):
        return plan_night(
            self.machine.config, HOST, self.warehouse, as_of=at_one(self.date + timedelta(days=1))
        )

    def alerts(self):
        with self.warehouse.reading() as session:
            return list_alerts(session).alerts

    def histories(self):
        with self.warehouse.reading() as session:
            return set(session.scalars(select(HISTORY_ID)))


@pytest.fixture
def nights(machine):
    machine.write_config(gdn={"pinned": ["*"]})
    return Nights(machine)


def add_another_model(nights, name):
    """It has the size and the header of `qwen`, as a fine-tune would."""
    contents = bytearray((nights.models / "qwen.gguf").read_bytes())
    contents[-100] ^= 1
    (nights.models / f"{name}.gguf").write_bytes(contents)


@pytest.mark.parametrize("alias", [False, True])
def test_a_renamed_model_goes_on_in_its_history_with_its_control(machine, nights, alias):
    nights.run_well()
    histories = nights.histories()
    nights.rename("qwen", "new")
    if alias:
        assert main(["alias", "--of", "model", "qwen", "new"]) == 0
    machine._programs(machine.folder / "own", "4567def")
    assert nights.run_well() == {"qwen": "new"}
    (control,) = {r.fingerprint.build for r in stored_results() if r.job.purpose is Purpose.CONTROL}
    assert control == "0123abc"
    nights.rename("new", "qwen")
    assert nights.run_well() == {"qwen": "qwen"}
    assert nights.histories() == histories


def test_output_that_goes_wrong_on_the_night_of_a_rename_is_caught(machine, nights):
    machine.write_config(suites={"output": {}})
    nights.run_well()
    nights.rename("qwen", "new")
    machine.set_driver("radv", "Mesa 25.2", wrong="all")
    assert [result.status for result in nights.run().failures] == [Status.WRONG_OUTPUT]


def test_a_rename_does_not_make_a_model_due(machine, nights):
    machine.write_config(gdn={"every_days": 7})
    assert nights.run_well() == {"qwen": "qwen"}
    nights.rename("qwen", "new")
    assert nights.run_well() == {}


def test_a_known_failure_rests_under_its_new_file_name(machine, nights):
    machine.set_driver("radv", "Mesa 25.1", fault="crash")
    for days in (1, 2, 3):
        machine.run_night(nights.date + timedelta(days=days))
    nights.date += timedelta(days=3)
    nights.rename("qwen", "new")
    plan = nights.next_plan()
    assert (plan.jobs, ["known failure" in one.reason for one in plan.deferred]) == ((), [True])


def test_models_that_swap_names_keep_their_own_histories(nights):
    add_another_model(nights, "gemma")
    nights.run_well()
    nights.rename("qwen", "spare", "gemma", "qwen", "spare", "gemma")
    # It is stored under the model's name too, and must not make us forget what each file held.
    assert main(["run", "gdn", "--model", str(nights.models / "qwen.gguf")]) == 0
    assert nights.run_well() == {"qwen": "gemma", "gemma": "qwen"}
    assert len({(r.job.model.name, r.fingerprint.model_hash) for r in stored_results()}) == 2


def test_another_model_of_the_same_size_does_not_stand_in_for_a_lost_one(nights):
    nights.run_well()
    add_another_model(nights, "new")
    (nights.models / "qwen.gguf").unlink()
    assert main(["alias", "--of", "model", "qwen", "new"]) == 0
    (failure,) = nights.run().failures
    assert (failure.job.model.name, failure.status) == ("qwen", Status.ENVIRONMENT_ERROR)


def test_an_alias_lets_a_copy_with_a_history_of_its_own_stand_in(machine, nights):
    machine.write_config(gdn={"pinned": ["qwen"]})
    machine.add_models("new")
    nights.run_well()
    histories = nights.histories()
    (nights.models / "qwen.gguf").unlink()
    summary = nights.run()
    assert summary.red and "gpubench alias --of model qwen new" in summary.plan.problems[0]
    assert main(["alias", "--of", "model", "qwen", "new"]) == 0
    assert not nights.run().red
    assert nights.run_well() == {"qwen": "new"}  # and the failure's alert has ended
    assert nights.histories() < histories


@pytest.mark.parametrize("lacking", ["contents", "names"])
def test_a_rename_is_followed_from_the_hashes_that_measuring_left(nights, home, lacking):
    nights.run_well()
    saved = home / "models" / f"{HOST}.json"
    entries = [{key: entry[key] for key in ("name", "path")} for entry in json.loads(saved.read_text())]
    saved.write_text(json.dumps(entries)) if lacking == "contents" else shutil.rmtree(saved.parent)
    nights.rename("qwen", "new")
    assert nights.run_well() == {"qwen": "new"}


@pytest.mark.parametrize("name", ["qwen", "new"])
def test_the_config_may_call_a_renamed_model_by_either_name(machine, nights, name):
    nights.run_well()
    nights.rename("qwen", "new")
    presets = {"small": {"models": [name], "flags": {"ub": 4}}}
    machine.write_config(gdn={"pinned": [f"radv/{name}"], "models": [name]}, presets=presets)
    jobs = nights.next_plan().jobs
    assert {(job.model.name, bool(job.flags)) for job in jobs} >= {("qwen", True)}
    assert any(job.pinned for job in jobs)
    machine.write_config(gdn={"models": [f"!{name}"]})
    assert nights.next_plan().jobs == ()
