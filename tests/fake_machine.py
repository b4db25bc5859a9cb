"""A made-up GPU machine for tests of whole nights. Its driver and all its numbers are made up.

Everything of gpubench is real, and so are git and CMake. The "build" installs tests/fake_llama.py, and a fake
`vulkaninfo` reports the driver.
"""

import os
import shlex
import shutil
import subprocess
from datetime import UTC, datetime, time

import pytest
import yaml
from sqlalchemy import true

from gpubench_ops.config import load_config
from gpubench_ops.experiments.standalone import carry_out
from gpubench_ops.night.host_session import HostSession
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.night.summary import store_and_summarise
from gpubench_ops.records import Purpose, new_id
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.results import read_results
from tests import fake_llama
from tests.llama_jobs import set_gpus

HOST = "box"
SMALL_GDN = {"prompts": [8], "generations": [4], "sweep_ubatches": [], "kernel_prompt": None, "repeats": 1}
SMALL_GDN |= {"depths": [0]}
_CMAKE_LISTS = """cmake_minimum_required(VERSION 3.14)
project(llama.cpp NONE)
foreach(name llama-bench llama-completion llama-perplexity llama-server)
  add_custom_target(${name} COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_SOURCE_DIR}/tools/${name} bin/${name})
endforeach()
"""


def _script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def at_one(night):
    return datetime.combine(night, time(1), UTC)


class FakeMachine:
    def __init__(self, folder, model):
        self.folder, self._model = folder, model
        self.path = folder / "gpubench.yaml"
        self.source = folder / "llama.cpp"
        self.calls_file = folder / "calls"
        self.events_file = folder / "events"
        self.environments = {}
        self._fake = fake_llama.install(folder / "fake", calls=self.calls_file)
        summary = r'printf "GPU0:\n\tdriverInfo = %s\n" "$DRIVER"'
        _script(folder / "tools/vulkaninfo", f'. "$FAKE_DRIVER"; {summary}')
        _script(folder / "tools/glslc", "echo 1.0")
        self._programs(folder / "own", "0123abc")
        self.add_models("qwen")

    def _programs(self, folder, build, **behaviour):
        settings = shlex.join(f"{k}={v}" for k, v in fake_llama.variables(**behaviour).items())
        for name in fake_llama.FLAGS:
            program = shlex.quote(str(self._fake / name))
            _script(
                folder / name,
                f'set -a; FAKE_LLAMA_BUILD={build}; . "$FAKE_DRIVER"; exec env {settings} {program} "$@"',
            )

    def add_models(self, *names):
        (self.folder / "models").mkdir(exist_ok=True)
        for name in names:
            shutil.copy(self._model, self.folder / "models" / f"{name}.gguf")

    def commit(self, moment, **behaviour):
        """A new llama.cpp commit, made at that time. `behaviour` holds settings of the fake llama.cpp."""
        self._programs(self.source / "tools", "fedcba9", **behaviour)
        _script(self.source / "tools/completion/stamp", f"# {moment}")
        (self.source / "CMakeLists.txt").write_text(_CMAKE_LISTS)
        who = {"NAME": "test", "EMAIL": "test@example.invalid", "DATE": moment.isoformat()}
        variables = {f"GIT_{role}_{k}": v for role in ("AUTHOR", "COMMITTER") for k, v in who.items()}
        steps = "git init -q && git add -A && git commit -qm change && git rev-parse HEAD"
        variables |= {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.check_output(steps, shell=True, cwd=self.source, env=variables, text=True).strip()

    def set_driver(self, environment, version, **behaviour):
        """`behaviour` holds settings of the fake llama.cpp, such as pp=800 or fault="crash"."""
        settings = {"DRIVER": version, **fake_llama.variables(**behaviour)}
        lines = [f"{name}={shlex.quote(value)}\n" for name, value in settings.items()]
        (self.folder / f"{environment}.driver").write_text("".join(lines))

    def add_environment(self, name, driver="Mesa 25.1", *, builds=False, **settings):
        self.set_driver(name, driver)
        variables = {
            "PATH": f"{self.folder / 'tools'}:{os.environ['PATH']}",
            "FAKE_DRIVER": str(self.folder / f"{name}.driver"),
        }
        llama = {"source": "upstream"} if builds else {"bin_dir": str(self.folder / "own")}
        self.environments[name] = {"backend": "vulkan", "variables": variables, **llama, **settings}

    def note(self, event):
        """A shell command that adds to `events`."""
        return f"echo {event} >> {shlex.quote(str(self.events_file))}"

    def write_config(self, *, gdn=None, host=None, **top):
        box = {
            "gpus": {"gpu0": {}},
            "models": [str(self.folder / "models")],
            "environments": self.environments,
        }
        box |= {"before": self.note("before"), "after": self.note("after"), "idle_wait_minutes": 0}
        document = {
            "hosts": {HOST: box | (host or {})},
            "sources": {"upstream": {"git": str(self.source)}},
            "suites": {"gdn": SMALL_GDN | (gdn or {})},
        }
        self.path.write_text(yaml.safe_dump(document | top, sort_keys=False))
        return self.config

    @property
    def config(self):
        return load_config(self.path)

    @property
    def events(self):
        return self.events_file.read_text().split() if self.events_file.exists() else []

    @property
    def calls(self):
        return fake_llama.calls(self.calls_file) if self.calls_file.exists() else []

    def run_night(self, night):
        """The night of an earlier date, without Airflow."""
        config, warehouse = self.config, open_warehouse()
        session = HostSession(config, HOST, new_id(), night, Purpose.NIGHTLY, spool_folder())
        session.open()
        session.begin_night()
        plan = plan_night(config, HOST, warehouse, as_of=at_one(night))
        plan.announce()
        carry_out(config, plan, spool_folder())
        session.close()
        return store_and_summarise(plan, warehouse, session.results)


def stored_results(suite="gdn"):
    warehouse = open_warehouse()
    with warehouse.reading() as session:
        found = [stored.result for stored in read_results(session, true())]
    warehouse.close()
    return [result for result in found if result.job.name == suite]


@pytest.fixture
def machine(tmp_path, gdn_model, monkeypatch):
    """With one environment, `radv`, that has its own llama.cpp. The real GPUs are hidden."""
    set_gpus(monkeypatch)
    made = FakeMachine(tmp_path / "machine", gdn_model)
    made.add_environment("radv")
    made.write_config()
    monkeypatch.setenv("GPUBENCH_CONFIG", str(made.path))
    return made
