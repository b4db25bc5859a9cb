import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.warehouse import open_warehouse
from tests import made
from tests.airflow_fixtures import browser_page
from tests.alerts.histories import add
from tests.llama.tiny_source import write_tree
from tests.web import lab
from tests.web.reading import links_of, text_of

WITHOUT_A_SERVER = """
import sys
sys.modules.update(dict.fromkeys(["airflow", "fastapi", "starlette", "plotly"]))
from gpubench_ops.cli.main import main
sys.exit(main(["report", "--out", "site", "--json"]))
"""


def test_a_site_needs_nothing_else_and_holds_nothing_private(warehouse, gdn_model, tmp_path, monkeypatch):
    lab.fill(warehouse, gdn_model)
    monkeypatch.chdir(tmp_path)
    assert main(["alerts", "ack", "1", "--note", "my own words"]) == 0
    done = subprocess.run([sys.executable, "-c", WITHOUT_A_SERVER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    files = {Path(name).name: Path(name).read_text() for name in json.loads(done.stdout)["files"]}
    night, matrix, data, *_ = files.values()
    assert "1 regression is open, 1 job failed" in text_of(night) and "driver 570 → 580" in text_of(night)
    assert lab.SCRIPT in text_of(matrix) and 'class="num best"' in matrix
    assert len([row for row in csv.DictReader(data.splitlines()) if row["model"] == lab.SCRIPT]) >= 60
    for name, page in files.items():
        assert not re.search(r"my own words|(?<![-\w])box(?![-\w])|made up|\d+ more", page)
        assert name.endswith(".csv") or lab.SCRIPT not in page
        assert name.endswith(".csv") or {
            link.partition("#")[0] for link in links_of(page) if link[0] != "#"
        } <= {
            *files,
            "data:,",
        }
    assert main(["report", "--out", "site", "--private"]) == 0
    assert "my own words" in Path("site/index.html").read_text()


def test_it_replaces_only_its_own_files(warehouse, tmp_path, capsys):
    add(warehouse, [1, 2])
    site = write_tree(tmp_path / "site", {"index.html": "<title>Mine</title>", "model-zoo.html": "mine"})
    assert (
        main(["report", "--out", str(site)]) == 2
        and "index.html: gpubench did not" in capsys.readouterr().err
    )
    assert len(list(site.iterdir())) == 2
    (site / "index.html").unlink()
    assert main(["report", "--out", str(site)]) == main(["report", "--out", str(site)]) == 0
    assert (site / "model-zoo.html").read_text() == "mine"


@pytest.mark.slow
def test_filtering_sorting_and_a_phone_in_a_real_browser(tmp_path):
    for model, gib, speeds in (("big", 60, (100, 300)), ("small", 4, (900, 200))):
        for environment, speed in zip(("radv", "rocm"), speeds, strict=True):
            points = [made.PP512, made.PP512.replace(test="pp512 @ d4096")]
            job = made.job(model=model, environment=environment, points=points)
            made.store(
                open_warehouse(), [made.result(job, [speed, speed / 2], facts={"model_bytes": gib * 2**30})]
            )
    assert main(["report", "--out", str(tmp_path / "site")]) == 0
    with browser_page(viewport={"width": 1280, "height": 800}) as page:
        page.goto((tmp_path / "site/matrix.html").as_uri())
        models = page.locator("tbody th a:visible").all_inner_texts
        assert models() == ["big", "small"]
        page.get_by_role("button", name="radv").click()
        assert models() == ["small", "big"]
        page.get_by_label("Up to GiB").fill("10")
        assert models() == ["small"]
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("td.best:visible").bounding_box()["x"] < 100
        page.locator("tbody th a:visible").click()
        page.go_back()
        for _ in range(2):
            assert page.get_by_label("Up to GiB").input_value() == "10" and models() == ["small"]
            page.reload()
        page.get_by_label("Up to GiB").fill("")
        cells = page.locator("tr[data-model=big]:visible td").all()
        assert [
            cell.get_attribute("data-name") for cell in sorted(cells, key=lambda c: c.bounding_box()["y"])
        ] == ["rocm", "radv"]
        page.locator("tbody th a:visible").first.click()
        assert page.get_by_text("Speed by depth").is_visible() and page.locator("svg.curve").count() == 3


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


def test_curves_leave_out_retired_environments_and_join_variants_that_repeat_the_depth(tmp_path):
    (tmp_path / "history.csv").write_text(
        "date,env,variant,model,test,ts_mean\n"
        "2025-08-01,retired,,qwen,tg32 @ d4096,10\n"
        "2025-08-01,radv,longctx1024,qwen,tg32 @ d1024,20\n"
        "2026-01-20,radv,longctx4096,qwen,tg32 @ d4096,40\n"
        "2026-01-20,radv,longctx8192,qwen,tg32 @ d8192,30\n"
    )
    assert main(["import", str(tmp_path / "history.csv")]) == 0
    assert main(["report", "--out", str(tmp_path / "site")]) == 0
    (page,) = (path.read_text() for path in (tmp_path / "site").glob("model-*.html"))
    assert "radv, 4,096: 40" in page and "radv, 8,192: 30" in page and "retired, " not in page
    assert "radv, 1,024" not in page
    assert "retired" in (tmp_path / "site/results.csv").read_text()


@pytest.mark.slow
def test_a_phone_shows_the_best_three_in_order_and_the_rest_on_request(tmp_path):
    for name, speed in zip("abcde", (50, 100, 100.1, 70, 100.2), strict=True):
        add(open_warehouse(), [speed], environment=name)
    assert main(["report", "--out", str(tmp_path / "site")]) == 0
    with browser_page(viewport={"width": 360, "height": 740}) as page:

        def shown():
            cells = sorted(page.locator("td:visible").all(), key=lambda cell: cell.bounding_box()["y"])
            return "".join(cell.get_attribute("data-name") for cell in cells)

        page.goto((tmp_path / "site/matrix.html").as_uri())
        assert shown() == "ecb"
        page.get_by_label("Environments").fill("a")
        assert shown() == "a"
        page.get_by_label("Environments").fill("")
        page.get_by_label("Show all 5").check()
        assert shown() == "ecbda"
