"""Nights and searches over compiled programs, which take their speed from the source and become the fake llama.cpp."""

import json
from datetime import timedelta
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.alerts import triage
from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.analysis.verdict.evidence import Commit
from gpubench_ops.cli.main import main
from gpubench_ops.experiments import one_side
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.night.same_programs import are_one_side
from gpubench_ops.records import Environment, Purpose, utc_now
from gpubench_ops.warehouse import open_warehouse
from tests import made
from tests.fake_machine import HOST, stored_results
from tests.fake_machine import machine as machine
from tests.llama.compiled_install import cc, library
from tests.llama.tiny_source import git, write_tree

_CMAKE_LISTS = """cmake_minimum_required(VERSION 3.14)
project(llama.cpp NONE)
add_custom_target(llama-bench mkdir -p bin COMMAND cc ${CMAKE_SOURCE_DIR}/main.c -o bin/llama-bench)
add_custom_target(llama-completion cp bin/llama-bench bin/llama-completion DEPENDS llama-bench)
"""
_PROGRAM = """#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
int main(int argc, char **argv) {
  char fake[4096];
  %s
  sprintf(fake, "%s%%s", strrchr(argv[0], '/'));
  return execv(fake, argv);
}"""
SLOW = {"pp": 800, "kernel_us": 400}


def program(machine, **behaviour):
    settings = (f'setenv("FAKE_LLAMA_{name.upper()}", "{value}", 1);' for name, value in behaviour.items())
    return _PROGRAM % (" ".join(settings), machine.folder / "fake")


class Nights:
    def __init__(self, machine):
        self.machine, self.date, self._numbers = machine, utc_now().date() - timedelta(days=9), count()
        self.behaviour = {}

    def commit(self, **changes):
        """Without changes, it touches only the docs."""
        self.behaviour |= changes
        files = {"CMakeLists.txt": _CMAKE_LISTS, "main.c": program(self.machine, **self.behaviour)}
        source = write_tree(
            self.machine.source, files | {"tools/completion/README": f"{next(self._numbers)}"}
        )
        for step in (["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message", "change"]):
            git(source, *step)
        return git(source, "rev-parse", "HEAD")

    def install(self, folder, build, **behaviour):
        library(folder / "libllama.so", "int llama;")
        linking = [f"-L{folder}", "-Wl,--no-as-needed", "-lllama", "-Wl,-rpath,$ORIGIN"]
        for name in ("llama-bench", "llama-completion"):
            cc(program(self.machine, build=build, **behaviour), folder / name, *linking)
        return folder

    def run(self):
        self.date += timedelta(days=1)
        assert not self.machine.run_night(self.date).red
        return self.follow_up()

    def follow_up(self):
        warehouse = open_warehouse(self.machine.config)
        follow_up_night(self.machine.config, warehouse, HOST, within_window=False)
        with warehouse.reading() as session:
            return tuple(alert for alert in list_alerts(session).alerts if alert.kind != "missing")

    def ran(self, *purposes):
        results = (r for r in stored_results() if r.job.purpose in purposes and r.job.night == self.date)
        return {result.fingerprint.build for result in results}


@pytest.fixture
def nights(machine):
    return Nights(machine)


def test_commits_that_cannot_differ_are_not_measured_and_the_one_that_does_is_named(machine, nights):
    machine.add_environment("radv", builds=True)
    machine.write_config(gdn={"kernel_prompt": 8, "generations": []})
    first = nights.commit()
    nights.run()
    docs = nights.commit()
    assert nights.run() == () and (nights.ran(Purpose.CONTROL), nights.ran(Purpose.NIGHTLY)) == (
        set(),
        {docs},
    )
    before = [nights.commit() for _ in range(4)]
    culprit = nights.commit(**SLOW)
    after = [nights.commit() for _ in range(3)]
    (alert,) = nights.run()
    assert (alert.bisection.culprit.commit, alert.bisection.commits) == (culprit, 8)
    assert alert.kernels[0].startswith("GATED_DELTA_NET (+60.0%")
    assert not nights.ran(*Purpose) & {first, *before, culprit, *after[:-1]}


def test_a_range_that_was_accepted_stays_so_when_its_last_commit_is_folded_away(machine, nights):
    machine.add_environment("radv", builds=True)
    machine.write_config(gdn={"generations": [], "repeats": 6}, alerts={"confirm_minutes": 0})
    nights.commit()
    nights.run()
    _, culprit, _, _ = nights.commit(), nights.commit(**SLOW), nights.commit(), nights.commit()
    (alert,) = nights.run()
    assert not (alert.bisection and alert.bisection.culprit)
    with open_warehouse(machine.config).writing() as session:
        triage.accept(session, alert.id)
    machine.write_config(gdn={"generations": [], "repeats": 6})
    assert not [one for one in nights.run() if one.state == "open"]
    with open_warehouse(machine.config).reading() as session:
        regressions = [one for one in list_alerts(session, None).alerts if one.kind == "regression"]
    assert [(one.id, one.state) for one in regressions] == [(alert.id, "accepted")]
    assert regressions[0].bisection.culprit.commit == culprit


def test_an_installed_llama_needs_a_control_only_on_the_night_that_its_programs_change(machine, nights):
    own, controls = machine.folder / "own", []
    machine.write_config(gdn={"generations": []})
    for build, tg in [("aaaaaaa", 50), ("bbbbbbb", 50), ("ccccccc", 51), ("ccccccc", 51), ("ddddddd", 52)]:
        nights.install(own, build, tg=tg)
        assert nights.run() == ()
        controls.append(nights.ran(Purpose.CONTROL))
    assert controls == [set(), set(), {"bbbbbbb"}, set(), {"bbbbbbb"}]


def test_a_new_driver_has_its_control_though_the_programs_are_the_same(machine, nights):
    machine.add_environment("radv", builds=True)
    machine.write_config(gdn={"generations": []})
    first = nights.commit()
    nights.run()
    nights.commit()
    machine.set_driver("radv", "Mesa 25.2")
    nights.run()
    assert nights.ran(Purpose.CONTROL) == {first}


def test_two_folders_are_one_side_only_with_the_same_libraries_and_variables(nights, tmp_path):
    def job(name, build, *, variables=None, **behaviour):
        folder = nights.install(tmp_path / name / "bin", build, **behaviour)
        place = {"variables": variables or {}}
        return made.job(environment=Environment(name="local", bin_dir=str(folder), place=place))

    old = job("old", "aaaaaaa", pp=1000)
    assert are_one_side(old, job("docs", "bbbbbbb", pp=1000))
    assert not are_one_side(old, job("slow", "bbbbbbb", pp=1001))
    assert not are_one_side(old, job("other", "bbbbbbb", pp=1000, variables={"GGML_VK_DISABLE_F16": "1"}))
    sides = [job(name, "aaaaaaa") for name in ("a", "b")]
    for name in ("a", "b"):
        library(tmp_path / name / "lib/libmath.so", f"int {name};")
        linking = [f"-L{tmp_path / name}/lib", "-Wl,--no-as-needed", "-lmath", "-Wl,-rpath,$ORIGIN/../lib"]
        library(tmp_path / name / "bin/libllama.so", "int llama;", *linking)
    assert not are_one_side(*sides)


def test_compare_runs_one_side_once_and_still_holds_it_to_its_budget(machine, nights, tmp_path, capsys):
    def compare(new, **alerts):
        machine.write_config(gdn={"generations": []}, alerts=alerts)
        code = main(["compare", "--measure", "--env", "radv", "--suite", "gdn", "--json", str(old), str(new)])
        return code, json.loads(capsys.readouterr().out)

    old, docs = (nights.install(tmp_path / name, name * 7, pp=1000) for name in "ab")
    code, answer = compare(docs)
    assert (code, [(row["outcome"], row["new"]) for row in answer["series"]]) == (0, [("same", 1000)])
    assert answer["parts"][0]["changed"] == {"build": ["aaaaaaa", "bbbbbbb"]}
    assert "same programs" in answer["evidence"] and len(stored_results()) == 1
    assert compare(docs, budgets=[{"metric": "tokens_per_s", "at_least": 2000}])[0] == 1
    code, answer = compare(nights.install(tmp_path / "c", "ccccccc", pp=700))
    assert (code, answer["series"][0]["outcome"]) == (1, "worse")


@given(st.lists(st.tuples(st.sampled_from("abc?"), st.booleans(), st.booleans()), min_size=2, max_size=12))
def test_folding_loses_no_commit_and_no_measured_build(facts):
    """Each commit has its programs, where known, and may be just built and may have been measured."""
    commits = [Commit(f"c{n}", f"c{n}") for n in range(len(facts))]
    ids = {
        c.build: None if programs == "?" else programs
        for c, (programs, _, _) in zip(commits, facts, strict=True)
    }
    built, measured = ({c.build for c, own in zip(commits, facts, strict=True) if own[at]} for at in (1, 2))
    job = made.job(environment=Environment(name="radv", build=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(one_side, "built_id", lambda environment, commit, programs: ids[commit])
        shorter = one_side.folded(job, commits, built, measured)
    assert [name for one in shorter for name in one.commits] == [one.commit for one in commits]
    assert {one.build for one in shorter} >= measured | {"c0", commits[-1].build}
    for one in (one for one in shorter if one.alike):
        assert ids[one.commit] and ids[one.commit] == ids[one.build] == ids[one.commits[-1]]
