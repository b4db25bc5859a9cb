"""Follows docs/guide.md from `init` on. A stand-in gives llama.cpp's speeds, so that nothing is timed."""

import os
import re
import shlex
from datetime import datetime, timedelta
from types import SimpleNamespace

import yaml

from gpubench_ops.cli.main import main
from gpubench_ops.night import inventory
from gpubench_ops.records import base
from tests import fake_llama
from tests.conftest import REPOSITORY

BLOCKS = re.findall(r"(?s)```(console|yaml)\n(.*?)```", (REPOSITORY / "docs/guide.md").read_text())


def without_figures(line):
    return re.sub(r"\s+", " ", re.sub(r"(?<![\w=])\d[\d,-]*\.\d+|\d{4}-\d\d-\d\d", "N", line))


def test_its_commands_print_what_it_shows(tmp_path, monkeypatch, capsys, gdn_model):
    programs = fake_llama.install(tmp_path / "bin", devices="", pp=422.22)
    bench = programs / "llama-bench"
    slowed = '[ -z "$GOMP_CPU_AFFINITY" ] || export FAKE_LLAMA_PP=120.21\nexec '
    bench.write_text(bench.read_text().replace("exec ", slowed))
    (tmp_path / "models").mkdir()
    (tmp_path / "models/tiny.gguf").write_bytes(gdn_model.read_bytes())
    monkeypatch.chdir(tmp_path)
    variables = {"HOME": tmp_path, "PATH": f"{programs}:{os.environ['PATH']}", "GPUBENCH_HOST": "box"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(inventory, "find_containers", list)
    config, codes, nights = {}, [], 0
    clock = SimpleNamespace(now=lambda zone: datetime.now(zone) + timedelta(days=nights))
    monkeypatch.setattr(base, "datetime", clock)

    for kind, text in BLOCKS:
        if kind == "yaml":
            config |= yaml.safe_load(text)
            (tmp_path / "gpubench.yaml").write_text(yaml.safe_dump(config))
            continue
        for command, shown in re.findall(r"(?m)^\$ gpubench (.*)\n((?:[^$].*\n)*)", text):
            nights += command == "run"
            codes.append(main(shlex.split(command)))
            printed = capsys.readouterr().out.replace(str(tmp_path), "/home/me")
            lines = set(map(without_figures, printed.splitlines()))
            assert [line for line in shown.splitlines() if without_figures(line) not in lines] == [], printed
    assert codes == [0, 0, 0, 1, 0, 0, 0, 0]
