import json
import subprocess
import sys

from gpubench_ops.cli.main import main
from tests import made
from tests.alerts.histories import add
from tests.web import lab
from tests.web.reading import links_of, text_of

WITHOUT_A_SERVER = """
import sys
sys.modules.update(dict.fromkeys(["airflow", "fastapi", "starlette", "plotly"]))
from gpubench_ops.cli.main import main
sys.exit(main(["report", "--out", "site", "--json"]))
"""


def test_two_files_that_need_nothing_else(warehouse, gdn_model, tmp_path):
    lab.fill(warehouse, gdn_model)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_SERVER], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    night, matrix = ((tmp_path / name).read_text() for name in json.loads(done.stdout)["files"])
    assert "1 regression is open, 1 job failed" in text_of(night)
    assert lab.SCRIPT in text_of(matrix) and 'class="num best"' in matrix
    for page in (night, matrix):
        assert "<script" not in page
        assert {link for link in links_of(page) if link[0] != "#"} == {"index.html", "matrix.html", "data:,"}


def test_an_earlier_night_and_bad_options(warehouse, home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["report"]) == 0
    add(warehouse, [1, 2])
    assert main(["report", "--date", str(made.night(0))]) == 0
    assert f"Sunday, {made.night(0)}" in (home / "reports/html/index.html").read_text()
    (tmp_path / "file").touch()
    assert main(["report", "--out", "file"]) == main(["report", "--date", "2030-01-01"]) == 2
    errors = capsys.readouterr().err
    assert "--out takes a folder" in errors and f"nothing ran on 2030-01-01; try {made.night(1)}" in errors
