"""An existing Airflow, far from the checkout, runs a night from `pip install` and a three-line DAG file."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from gpubench_ops.airflow.names import NIGHTLY_DAG
from gpubench_ops.records import Status
from tests.deployment.plain_compose import REPOSITORY
from tests.fake_machine import stored_results

pytestmark = pytest.mark.airflow

_WHERE = """
import gpubench_ops, sys
from importlib.metadata import distribution
from gpubench_ops.shipped import DAGS, INCLUDE
(plugin,) = distribution("gpubench-ops").entry_points.select(group="airflow.plugins")
print(gpubench_ops.__file__, DAGS, INCLUDE, distribution("gpubench-ops").locate_file(""), sep="\\n")
"""


def run(*command, **options):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def as_git_url(source):
    who = "-c user.name=test -c user.email=test@example.invalid"
    steps = f"git init -q && git add -A && git {who} commit -qm all"
    run("sh", "-c", steps, cwd=source, env={"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull})
    return f"git+{source.as_uri()}"


def copy_source(folder):
    """Only what .dockerignore lets into an image, so that list is checked too."""
    folder.mkdir()
    for name in re.findall(r"^!(.+)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE):
        if (REPOSITORY / name).is_dir():
            shutil.copytree(REPOSITORY / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(REPOSITORY / name, folder)
    return folder


def documented_dag_file():
    (code,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/deployment.md").read_text(), re.DOTALL)
    assert len(code.splitlines()) == 3
    return code


@pytest.mark.parametrize("packed", [as_wheel, as_git_url])
def test_it_runs_a_night(packed, machine, tmp_path):
    source, prefix = copy_source(tmp_path / "source"), tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin/python"
    # A folder that a .pth file names lends its packages, but not its own .pth files, so not the checkout.
    (next(prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
    run(python, "-m", "pip", "install", *options, packed(source), cwd=tmp_path)
    shutil.rmtree(source)

    variables = {name: value for name, value in os.environ.items() if name.startswith(("GPUBENCH_", "PATH"))}
    variables |= {"HOME": str(tmp_path), "AIRFLOW__CORE__LOAD_EXAMPLES": "False"}
    away = {"cwd": tmp_path, "env": variables}
    assert all(path.startswith(str(prefix)) for path in run(python, "-c", _WHERE, **away).splitlines())
    (tmp_path / "airflow/dags").mkdir(parents=True)
    (tmp_path / "airflow/dags/gpubench.py").write_text(documented_dag_file())
    run(python, "-m", "airflow", "db", "migrate", **away)
    run(python, "-m", "airflow", "dags", "test", NIGHTLY_DAG, **away)
    assert [result.status for result in stored_results()] == [Status.OK]
    assert "pp8" in run(prefix / "bin/gpubench", "export", "--format", "csv", **away)
