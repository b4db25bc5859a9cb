import runpy
import sys

import pytest

from tests.conftest import REPOSITORY

SCRIPTS = [
    path for path in sorted((REPOSITORY / "benchmarks").rglob("*.py")) if "\nif __name__" in path.read_text()
]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_every_script_starts(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script), run_name="__main__")
    assert stop.value.code == 0 and capsys.readouterr().out.startswith("usage: ")
