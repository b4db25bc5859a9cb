"""Whole nights, with real git, CMake and processes. The fake llama.cpp only lets a commit set its speed."""

import json
import os
import subprocess
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import func, select

from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.cli.main import main
from gpubench_ops.config import load_config
from gpubench_ops.experiments import loop
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.experiments.standalone import carry_out
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import base, utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.tables.results import ResultRow
from tests import fake_llama

CMAKE_LISTS = """cmake_minimum_required(VERSION 3.14)
project(llama.cpp NONE)
add_custom_target(llama-completion)
add_custom_target(llama-bench ${CMAKE_COMMAND} -E copy_directory ${CMAKE_SOURCE_DIR}/programs bin)
"""


class Lab:
    def __init__(self, folder, model, webhook):
        self.repository, self.config_path = folder / "llama", folder / "gpubench.yaml"
        (self.repository / "tools/completion").mkdir(parents=True)
        (self.repository / "tools/completion/main.cpp").touch()
        self.git("init", "--quiet")
        self.environment = {"source": "ours"}
        self.alerts = {"routes": {"hook": {"url": f"json://{webhook.address}"}}}
        self.model, self.nights, self.warehouse = model, 0, open_warehouse()

    def git(self, *arguments):
        who = {
            f"GIT_{r}_{k}": "test@example.invalid" for r in ("AUTHOR", "COMMITTER") for k in ("NAME", "EMAIL")
        }
        variables = {**os.environ, **who, "GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.check_output(
            ["git", *arguments], cwd=self.repository, env=variables, text=True
        ).strip()

    def commit(self, subject, *, builds=True, **speeds):
        (self.repository / "CMakeLists.txt").write_text(
            CMAKE_LISTS if builds else "message(FATAL_ERROR broken)"
        )
        fake_llama.install(self.repository / "programs", devices="", **speeds)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def config(self):
        config = {
            "sources": {"ours": {"git": str(self.repository)}},
            "hosts": {"box": {"models": [str(self.model)], "environments": {"local": self.environment}}},
            "suites": {"gdn": {"prompts": [512], "sweep_ubatches": [], "depths": [0], "repeats": 1}},
            "alerts": self.alerts,
        }
        self.config_path.write_text(json.dumps(config))
        return load_config(self.config_path)

    def night(self):
        config = self.config()
        self.nights += 1
        plan = plan_night(config, "box", self.warehouse, as_of=utc_now())
        plan.announce()
        results = carry_out(config, plan, spool_folder())
        assert "build_failed" not in [result.status for result in results]
        load_spool(self.warehouse)
        follow_up_night(config, self.warehouse, "box")
        with self.warehouse.reading() as session:
            return list_alerts(session)

    def good_nights(self, count=3):
        for number in range(count):
            self.commit(f"Tidy up {number}")
            assert self.night().alerts == ()

    def count(self, purpose):
        with self.warehouse.reading() as session:
            return session.scalar(select(func.count()).where(ResultRow.purpose == purpose))


@pytest.fixture
def lab(tmp_path, gdn_model, webhook, monkeypatch):
    lab = Lab(tmp_path, gdn_model, webhook)
    clock = SimpleNamespace(now=lambda zone: datetime.now(zone) + timedelta(days=lab.nights))
    monkeypatch.setattr(base, "datetime", clock)
    return lab


def test_a_slow_commit_is_named_in_one_message_and_its_revert_resolves_it(lab, webhook, capsys, tmp_path):
    lab.good_nights()
    assert lab.count("confirmation") == 0
    lab.commit("Rename a flag")
    lab.commit("Break the build", builds=False)
    parent = lab.commit("Fix the build")
    culprit = lab.commit("Add a bounds check", pp=900)
    lab.commit("Update the docs", pp=900)
    (alert,) = lab.night().alerts
    assert (alert.cause, alert.changed["build"]) == ("code", (parent, culprit))
    assert [(series.test, round(series.change_pct)) for series in alert.series] == [("pp512", -10)]
    assert "skip" in [step.verdict for step in alert.bisection.steps]
    lab.commit("Still slow", pp=900)
    assert [later.id for later in lab.night().alerts] == [alert.id]
    (message,) = webhook.received
    assert f"{culprit[:12]} (Add a bounds check)" in message["title"]
    assert f"gpubench compare {parent[:12]} {culprit[:12]} --measure" in message["message"]
    assert main(["alerts", "upstream", str(alert.id)]) == 0
    facts, policy = capsys.readouterr()
    assert f"for commit in {parent[:12]} {culprit[:12]}; do" in facts and "build/bin/llama-bench " in facts
    assert "-10.0%" in facts and str(tmp_path) not in facts and "write the report yourself" in policy

    lab.commit("Revert the bounds check")
    assert lab.night().alerts == ()
    assert "Resolved" in webhook.received[1]["title"]
    assert "Ended: fixed by commit" in webhook.received[1]["message"]


@pytest.mark.parametrize("fault", [{"pp": 800}, {"fault": "out_of_memory"}], ids=["slow", "failing"])
def test_the_commit_is_found_inside_a_merge(lab, fault):
    lab.good_nights(2)
    lab.git("switch", "--quiet", "--create", "side")
    culprit = lab.commit("Rework the kernel", **fault)
    lab.commit("Name its variables", **fault)
    lab.git("switch", "--quiet", "-")
    lab.commit("Meanwhile")
    lab.git("merge", "--quiet", "--no-ff", "--no-edit", "side")
    (alert,) = lab.night().alerts
    assert alert.bisection.culprit.commit == culprit


def test_a_changed_environment_is_not_blamed_on_the_code(lab, webhook):
    lab.good_nights()
    lab.commit("An innocent change")
    lab.environment["variables"] = fake_llama.variables(pp=800)
    (alert,) = lab.night().alerts
    assert (alert.cause, alert.bisection, lab.count("bisection")) == ("environment", None, 0)
    assert "moved with it" in alert.series[0].evidence
    assert "variables" in webhook.received[0]["title"]


def test_a_bad_night_is_suspected_and_never_told(lab, webhook, monkeypatch):
    lab.good_nights()
    lab.commit("An innocent change")
    with monkeypatch.context() as weather:
        weather.setenv("FAKE_LLAMA_PP", "400")
        listing = lab.night()
    assert (listing.alerts, len(listing.suspected)) == ((), 1)
    lab.good_nights(2)
    assert webhook.received == []


def test_two_commits_of_one_night_each_get_their_own_series(lab):
    lab.good_nights()
    first = lab.commit("Slow the prompt", pp=800)
    second = lab.commit("Slow generation", pp=800, tg=40)
    blamed = {
        series.test: alert.bisection.culprit.commit for alert in lab.night().alerts for series in alert.series
    }
    assert blamed == {"pp512": first, "tg128": second}


def test_out_of_time_goes_on_next_night(lab, webhook, monkeypatch):
    lab.good_nights()
    lab.commit("Harmless")
    culprit = lab.commit("Slow", pp=900)
    lab.alerts["confirm_minutes"] = 0
    (told,) = lab.night().alerts  # the night's own pairs prove it
    assert (told.cause, told.bisection.done) == ("code", False)
    assert "goes on next night" in webhook.received[0]["message"]

    del lab.alerts["confirm_minutes"]
    run_job, bisecting = loop.run_job, []

    def run_until_bisecting(job, *arguments, **options):
        if job.purpose == "bisection" and job.position:
            bisecting.append(job)
        if len(bisecting) > 3:
            raise loop.OutOfTime("the window closed")
        return run_job(job, *arguments, **options)

    with monkeypatch.context() as short_night:
        short_night.setattr(loop, "run_job", run_until_bisecting)
        (alert,) = lab.night().alerts
    assert (alert.id, alert.bisection.done, bool(alert.bisection.steps)) == (told.id, False, True)
    assert lab.night().alerts[0].bisection.culprit.commit == culprit
    assert ["Update" in message["title"] for message in webhook.received] == [False, True]


def test_a_commit_that_crashes_is_found(lab):
    lab.good_nights(2)
    culprit = lab.commit("Read past the end", fault="crash", fault_when="tg128")
    lab.commit("Harmless", fault="crash", fault_when="tg128")
    (alert,) = lab.night().alerts
    assert (alert.kind, alert.cause, alert.bisection.culprit.commit) == ("failure", "code", culprit)


def test_a_failure_that_the_old_build_shares_is_not_the_codes(lab, monkeypatch):
    lab.good_nights(2)
    lab.commit("An innocent change")
    monkeypatch.setenv("FAKE_LLAMA_FAULT", "out_of_memory")
    (alert,) = lab.night().alerts
    assert (alert.kind, alert.cause, alert.bisection) == ("failure", "unknown", None)


def test_an_images_own_llama_is_measured_against_a_kept_copy(lab, tmp_path):
    lab.environment = {"bin_dir": str(fake_llama.install(tmp_path / "bin", devices=""))}
    lab.good_nights(4)
    lab.environment = {
        "bin_dir": str(fake_llama.install(tmp_path / "bin2", devices="", pp=700, build="def5678"))
    }
    (alert,) = lab.night().alerts
    assert "the last good build against the new one" in alert.series[0].evidence
    assert alert.changed == {"build": ("abc1234", "def5678")}


def test_two_images_commits_are_bisected_where_there_is_a_source(lab, tmp_path):
    def image(commit, **speeds):
        folder = fake_llama.install(tmp_path / commit, devices="", build=commit[:7], **speeds)
        lab.environment = {"source": "ours", "bin_dir": str(folder)}

    image(lab.commit("First"))
    for _ in range(3):
        lab.night()
    culprit = lab.commit("Slow", pp=850)
    image(lab.commit("Later", pp=850), pp=850)
    assert lab.night().alerts[0].bisection.culprit.commit == culprit


def test_compare_and_bisect_by_hand(lab, capsys):
    good = lab.commit("First")
    culprit = lab.commit("Slow", pp=900)
    bad = lab.commit("Later", pp=900)
    lab.config()

    def gpubench(*arguments):
        code = main([*arguments, "--json", "--config", str(lab.config_path)])
        return code, json.loads(capsys.readouterr().out)

    for extra in (["--measure", "--suite", "gdn"], []):  # the second finds the first one's results stored
        code, comparison = gpubench("compare", good[:9], bad[:9], *extra)
        changes = {series["test"].split()[0]: round(series["change_pct"]) for series in comparison["series"]}
        assert (code, changes) == (1, {"pp512": -10, "tg128": 0})
    code, bisection = gpubench("bisect", "--good", good, "--bad", bad)
    assert (code, bisection["culprits"]) == (0, [culprit])
    assert gpubench("bisect", "--good", "nonesuch", "--bad", bad)[0] == 2


def test_a_commit_that_crashes_one_test_is_newly_failing_wherever_it_is_compared(lab, capsys):
    good = lab.commit("First")
    lab.commit("Harmless")
    culprit = lab.commit("Read past the end", fault="crash", fault_when="tg128")
    bad = lab.commit("Later", fault="crash", fault_when="tg128")
    lab.config()

    def gpubench(*arguments):
        code = main([*arguments, "--json", "--config", str(lab.config_path)])
        return code, json.loads(capsys.readouterr().out)

    for extra in (["--measure", "--suite", "gdn"], []):
        code, comparison = gpubench("compare", good, bad, *extra)
        crash, other = comparison["series"]
        assert (code, crash["test"][:5], crash["outcome"]) == (1, "tg128", "newly failing")
        assert (crash["old"], crash["new"], crash["new_basis"]["failure"]) == (50, None, "crashed")
        assert (crash["new_basis"]["builds"], other["change_pct"]) == ([bad], 0)
    code, comparison = gpubench("compare", bad, good)
    assert (code, comparison["series"][0]["outcome"]) == (0, "mended")
    _, bisection = gpubench("bisect", "--good", good, "--bad", bad)
    assert (bisection["culprits"], bisection["searches"][0]["proof"]["outcome"]) == (
        [culprit],
        "newly failing",
    )


def test_a_commit_that_breaks_the_build_is_found_and_an_unbuilt_old_side_is_no_success(lab, capsys):
    good = lab.commit("First")
    culprit = lab.commit("Break the build", builds=False)
    bad = lab.commit("Later", builds=False, pp=1001)
    lab.config()
    options = ["--json", "--config", str(lab.config_path)]

    assert main(["bisect", "--good", good, "--bad", bad, *options]) == 0
    assert json.loads(capsys.readouterr().out)["culprits"] == [culprit]
    assert main(["compare", bad, good, "--measure", *options]) == 1
    assert {row["outcome"] for row in json.loads(capsys.readouterr().out)["series"]} == {"not measured"}
