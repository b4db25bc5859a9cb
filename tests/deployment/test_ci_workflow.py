"""The workflow of docs/ci.md: real actionlint reads it, and its step runs in a clone, as a runner would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.cli.commands.test_compare_command import branch, compare, programs  # noqa: F401
from tests.conftest import REPOSITORY
from tests.needs import tool

(WORKFLOW,) = re.findall(r"(?s)```yaml\n(.*?)```", (REPOSITORY / "docs/ci.md").read_text())


def test_actionlint_accepts_it():
    def lint(text):
        return subprocess.run([tool("actionlint"), "-"], input=text, text=True, capture_output=True)

    done = lint(WORKFLOW)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    assert lint(WORKFLOW.replace("github.ref", "github.reff")).returncode == 1


@pytest.mark.parametrize(("speed", "code"), [(1080, 0), (800, 1)])
def test_the_step_ends_as_the_gate_does_and_fills_the_summary(tmp_path, branch, gdn_model, speed, code):  # noqa: F811
    clone, summary = tmp_path / "runner/llama.cpp", tmp_path / "summary.md"
    subprocess.run(["git", "clone", "-q", "--branch", "mine", tmp_path / "llama.cpp", clone], check=True)
    programs(clone / "tools", pp=speed, tg=100)
    commit = (
        "git checkout -q --detach && git -c user.name=a -c user.email=a@example.invalid commit -qam change"
    )
    subprocess.run(commit, shell=True, cwd=clone, check=True)
    step = yaml.safe_load(WORKFLOW)["jobs"]["gate"]["steps"][-1]
    variables = {"GITHUB_BASE_REF": "master", "GITHUB_STEP_SUMMARY": str(summary), "MODEL": str(gdn_model)}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert (step["shell"], list(step["env"])) == ("bash", ["MODEL"])
    narrowed = step["run"].replace("--measure", "--measure --suite gdn --prompts 8 --test pp8 --backend cpu")
    done = subprocess.run(
        ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", narrowed],
        cwd=clone,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert f"{speed / 10 - 100:+.1f}%" in summary.read_text() and "| pp8" in summary.read_text()
