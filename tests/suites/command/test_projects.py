"""The `command` suite through whole nights, with a real compiled project in a real git repository."""

import json
from datetime import timedelta

import pytest
import yaml
from sqlalchemy import select

from gpubench_ops.alerts.culprits import read_culprits
from gpubench_ops.alerts.evidence import read_evidence
from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.alerts.wording import title
from gpubench_ops.cli.main import main
from gpubench_ops.config import load_config
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.doctor import examine
from gpubench_ops.errors import InputError
from gpubench_ops.experiments.backfill.planning import plan_backfill, run_backfill_job
from gpubench_ops.experiments.choice import Choice
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.experiments.standalone import carry_out
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.night.summary import store_and_summarise
from gpubench_ops.records import Purpose, Status, utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.tables.results import Series
from tests.fake_machine import at_one, stored_results
from tests.llama.tiny_source import git, write_tree
from tests.llama_jobs import set_gpus

# It counts its steps in place of timing them, so that a busy machine cannot fail the test. The memory is real.
PROGRAM = """#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
int main(int count, char **words) {
    size_t bytes = (size_t) MIB * (count > 1 ? atoi(words[1]) : 1) << 20;
    volatile char *held = memset(malloc(bytes), 1, bytes);
    usleep(150000);
    printf("rate: %d\\n", 6000 / STEPS * held[0]);
}
"""
BUILD = "cc -O0 -o trainer main.c && echo built >> $BUILDS"
RATE = {"samples_per_s": {"better": "higher", "unit": "samples/s", "pattern": "rate: ([0-9.]+)"}}
TRAINER = {"source": "mine", "build": BUILD, "command": "./trainer", "metrics": RATE}
# Its wall time is that of a sleep, and says nothing.
ALERTS = {"min_change_pct": {"wall_s": 1000}}


class Project:
    def __init__(self, folder):
        self.folder, self.path = folder / "mine", folder / "gpubench.yaml"
        self.builds = folder / "builds.txt"
        self._first, self._nights = utc_now().date() - timedelta(1), 0
        self.folder.mkdir()
        git(self.folder, "init", "--quiet")

    def configure(self, **suites):
        host = {"environments": {"cpu": {"variables": {"BUILDS": str(self.builds)}}}}
        sources = {"mine": {"path": str(self.folder)}}
        document = {"hosts": {"box": host}, "sources": sources, "suites": suites, "alerts": ALERTS}
        self.path.write_text(yaml.safe_dump(document))
        return load_config(self.path)

    def commit(self, steps=6, mib=40, text=PROGRAM):
        write_tree(
            self.folder, {"main.c": f"#define STEPS {steps}\n#define MIB {mib}\n{text}", "n": str(utc_now())}
        )
        git(self.folder, "add", "--all")
        git(self.folder, "commit", "--quiet", "--message", f"{steps} steps, {mib} MiB")
        return git(self.folder, "rev-parse", "HEAD")

    def night(self):
        config, warehouse = load_config(self.path), open_warehouse()
        plan = plan_night(config, "box", warehouse, as_of=at_one(self._first + timedelta(self._nights)))
        self._nights += 1
        plan.announce()
        carry_out(config, plan, spool_folder())
        self.summary = store_and_summarise(plan, warehouse)
        follow_up_night(config, warehouse, "box", within_window=False)
        with warehouse.reading() as session:
            return list_alerts(session).alerts

    def quiet_nights(self, count):
        for _ in range(count):
            self.commit()
            assert self.night() == ()
            assert not self.summary.red


@pytest.fixture
def project(tmp_path, monkeypatch):
    set_gpus(monkeypatch)
    monkeypatch.setenv("GPUBENCH_CONFIG", str(tmp_path / "gpubench.yaml"))
    return Project(tmp_path)


def test_a_slow_commit_and_a_memory_hungry_one_are_each_named(project, capsys):
    config = project.configure(command={"benchmarks": {"trainer": TRAINER}})
    project.quiet_nights(3)
    assert len(project.builds.read_text().split()) == 3
    assert {r.job.purpose for r in stored_results("command")} >= {Purpose.NIGHTLY, Purpose.CONTROL}
    assert not [check for check in examine(config, "box") if check.state == "problem"]
    project.commit()
    slow, _, hungry, _ = (project.commit(*sizes) for sizes in [(8, 40), (8, 40), (8, 80), (8, 80)])
    alerts = {alert.series[0].metric: alert for alert in project.night()}
    assert alerts.keys() == {"samples_per_s", "peak_ram_mib"}
    assert f"-25.0% (cpu, trainer): mine commit {slow[:12]}" in title(alerts["samples_per_s"])
    assert f"mine commit {hungry[:12]}" in title(alerts["peak_ram_mib"])
    assert main(["run", "command", "--ref", slow, "--repeats", "1", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [m["value"] for r in results for m in r["measurements"] if m["metric"] == "samples_per_s"] == [750]


def test_a_broken_build_is_traced_to_its_commit_and_its_fix_is_seen(project):
    project.configure(command={"benchmarks": {"trainer": TRAINER}})
    project.quiet_nights(2)
    project.commit()
    broken = project.commit(text="int main(")
    project.commit(text="int main(")
    (alert,) = project.night()
    assert (alert.kind, alert.bisection.culprit.commit) == ("failure", broken)
    assert "llama" not in title(alert)
    project.quiet_nights(1)


def test_a_sweeps_rise_in_memory_is_traced_to_its_commit(project):
    workload = {
        "source": "mine",
        "build": BUILD,
        "command": "./trainer {batch_size}",
        "batch_sizes": [1, 2, 3],
    }
    project.configure(vram_sweep={"workloads": {"trainer": workload}, "every_days": 3})
    project.quiet_nights(2)
    hungry = project.commit(mib=60)
    project.commit(mib=60)
    assert [alert.bisection.culprit.commit for alert in project.night()] == [hungry]


def test_quantization_and_backfills_use_the_same_builds(project):
    commands = {"f32_command": "./trainer 4", "int8_command": "./trainer 1"}
    config = project.configure(
        command={"benchmarks": {"trainer": TRAINER}, "repeats": 1},
        quantization={"workloads": {"net": {"source": "mine", "build": BUILD, **commands}}, "repeats": 1},
    )
    commit = project.commit()
    backfill = plan_backfill(config, "box", open_warehouse(), as_of=utc_now(), choice=Choice())
    results = [result for job in backfill.plan.jobs for result in run_backfill_job(config, None, job)]
    assert sorted((r.job.suite, r.status, r.fingerprint.build) for r in results) == [
        ("command", Status.OK, commit),
        ("quantization", Status.OK, commit),
    ]
    assert project.builds.read_text() == "built\n"


def test_a_missing_metric_fails_alone_and_quotes_the_output(project):
    metrics = RATE | {"loss": {"better": "lower"}}
    project.configure(command={"benchmarks": {"b": {"command": "echo rate: 5", "metrics": metrics}}})
    project.night()
    outcomes = {m.metric: m.value or m.reason for m in stored_results("command")[0].measurements}
    assert (outcomes["samples_per_s"], outcomes["wall_s"] > 0, project.summary.red) == (5, True, True)
    assert outcomes["loss"] == "loss: no JSON object has 'loss'; the output ends with 'rate: 5'"


def test_a_frameworks_benchmarks_are_found_and_one_that_goes_is_missed(project):
    def configure(*names, **more):
        rows = [{"fullname": name, "stats": {"median": 0.5}} for name in names]
        (project.folder / "out.json").write_text(json.dumps({"benchmarks": rows}))
        benchmark = {
            "command": "cp out.json {report}",
            "folder": "mine",
            "format": "pytest-benchmark",
            **more,
        }
        project.configure(command={"benchmarks": {"b": benchmark}, "repeats": 1})

    def timed():
        result = stored_results("command")[-1]
        return {m.test: m.value or m.status for m in result.measurements if m.metric == "iteration_us"}

    configure("a", "b")
    assert (project.night(), timed()) == ((), {"a": 500_000, "b": 500_000})
    configure("a", "c")
    assert [alert.kind for alert in project.night()] == ["failure"]
    assert timed() == {"a": 500_000, "b": Status.NO_RESULT, "c": 500_000}
    configure("a", "c", tests=["!b"])
    project.night()
    assert (timed(), project.summary.red) == ({"a": 500_000, "c": 500_000}, False)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"source": "mime"}, r"benchmarks.b.source: .*did you mean 'mine'"),
        ({"source": None}, "`build` needs a `source`"),
        ({"folder": "."}, "not both"),
        ({"command": {}}, "benchmarks.b.command: should be a line"),
        ({"command": ""}, "benchmarks.b.command"),
        ({"metrics": {"m": {"better": "higher", "pattern": "("}}}, "m.pattern: not a regular expression"),
        ({"metrics": {"m": {"better": "higher", "pattern": "rate"}}}, "needs one group"),
        ({"metrics": {"m": {"better": "lower", "pattern": "(?P<name>a)(?P<value>1)"}}}, "group named `name`"),
        ({"metrics": {"m": {"better": "lower", "pattern": "(?P<value>1)(?P<unit>s)"}}}, "give the `unit`"),
        ({"wrong": "FAILED|"}, "wrong: matches an empty line"),
        ({"metrics": {"wall_s": {"better": "lower"}}}, "measured for every command"),
        ({"metrics": {"tokens_per_s": {"better": "lower"}}}, "higher is better"),
    ],
)
def test_a_bad_benchmark_is_named(project, changes, words):
    with pytest.raises(InputError, match=words):
        project.configure(command={"benchmarks": {"b": TRAINER | changes}})


CASE_US = {
    "better": "lower",
    "unit": "us",
    "pattern": r"(?P<test>\w+) +time: (?P<value>[0-9.]+) (?P<unit>\S+)",
}
KERNELS = TRAINER | {"wrong": "FAILED|mismatch", "metrics": {"case_us": CASE_US}}
# Seven convolutions. STEPS of 7 or more makes the third ten times slower, and MIB of 41 the fifth wrong.
CONVOLUTIONS = """#include <stdio.h>
#include <unistd.h>
int main(void) {
    for (int n = 1; n <= 7; n++)
        printf("conv%d time: %s %s\\n", n, n == 3 && STEPS > 6 ? "9.8 ms" : "980 us",
               n == 5 && MIB > 40 ? "FAILED" : "");
    usleep(50000);
    return MIB > 40 && puts("1 of 7 FAILED");
}
"""


def test_a_slow_case_and_a_wrong_one_are_each_traced_to_their_commit(project):
    project.configure(command={"benchmarks": {"kernels": KERNELS}})
    for _ in range(3):
        project.commit(text=CONVOLUTIONS)
        assert project.night() == ()
    _, slow, wrong, _ = (
        project.commit(*sizes, CONVOLUTIONS) for sizes in [(6, 40), (7, 40), (7, 41), (7, 41)]
    )
    alerts = {alert.bisection.culprit.commit: alert for alert in project.night()}
    assert [(one.test, round(one.change_pct)) for one in alerts.pop(slow).series] == [("conv3", 900)]
    assert [(one.test, one.status) for one in alerts.pop(wrong).series] == [("conv5", "wrong_output")]
    assert not alerts
    with open_warehouse().reading() as session:
        series = session.scalars(select(Series).filter_by(suite="command")).all()
        evidence = read_evidence(session, series, AlertSettings(), read_culprits(session))
    assert {one.metric.name: one.metric.family for one in evidence.values()} == {
        "case_us": 7,
        "wall_s": 1,
        "peak_ram_mib": 1,
    }


def test_a_comparison_finds_the_cases_before_any_night_has(project, capsys):
    project.configure(command={"benchmarks": {"kernels": KERNELS}})
    sides = [project.commit(text=CONVOLUTIONS), project.commit(7, 41, CONVOLUTIONS)]
    assert main(["compare", *sides, "--measure", "--test", "conv*", "--json"]) == 1
    outcomes = {row["test"]: row["outcome"] for row in json.loads(capsys.readouterr().out)["series"]}
    assert (outcomes.pop("conv3"), outcomes.pop("conv5"), len(outcomes)) == ("worse", "newly failing", 5)
    assert main(["compare", *sides, "--measure", "--test", "conv8"]) == 2
    assert "conv8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "statuses"),
    [
        ("echo a time: 1 us; echo checksum mismatch", {Status.WRONG_OUTPUT}),
        ("echo a time: 1 us; echo a FAILED; kill -SEGV $$", {Status.CRASHED}),
        ("echo nothing ran", {Status.NO_RESULT}),
    ],
)
def test_a_run_that_names_no_case_or_crashes_fails_whole(project, command, statuses):
    benchmark = {"command": command, "wrong": KERNELS["wrong"], "metrics": KERNELS["metrics"]}
    project.configure(command={"benchmarks": {"b": benchmark}})
    project.night()
    assert {m.status for m in stored_results("command")[0].measurements} == statuses
