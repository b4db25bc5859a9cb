import csv
import io
import json
import shutil
import sys

import pyarrow.parquet as pq
import pytest
from sqlalchemy import text

from gpubench_ops.cli.main import main
from gpubench_ops.importers import importing
from gpubench_ops.records import Purpose, Status
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.results import read_log, read_result
from tests.made import job, result, store

HISTORY = """date,environment,model,test,metric,value
2026-01-01,radv,qwen,pp512,tokens_per_s,100.5
2026-01-02,radv,qwen,pp512,tokens_per_s,101
2026-01-03,radv,qwen,pp512,tokens_per_s,-1
"""
LOG = "| model | backend | fa | test | t/s |\n| q | Vulkan | 1 | pp512 | 99.00 ± 1.00 |\n"


@pytest.fixture
def gpubench(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old/2026-01-05").mkdir(parents=True)
    (tmp_path / "old/history.csv").write_text(HISTORY)
    (tmp_path / "old/2026-01-05/qwen__radv__fa1.log").write_text(LOG)

    def run(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


def count(warehouse, view="all_measurements"):
    with warehouse.reading() as session:
        return session.scalar(text(f"SELECT count(*) FROM {view}"))


def test_imports_pass_the_gate_once(gpubench, warehouse, monkeypatch):
    monkeypatch.setattr(importing, "_BATCH_ROWS", 5)
    shutil.copytree("old", "copy")
    code, out, err = gpubench("import", "old", "copy", "--json")
    runs = json.loads(out)["runs"]
    assert code == 0 and [run["new"] for run in runs] == [True] * 4 + [False] * 4
    assert runs[2]["measurements"][0]["quarantine"] == "not a possible throughput" and "quarantined" in err
    assert "Added 0 runs; 4 already there" in gpubench("import", "old")[1]
    assert (count(warehouse), count(warehouse, "all_results"), count(warehouse, "nightly_history")) == (
        4,
        4,
        3,
    )
    with warehouse.reading() as session:
        assert read_log(session, runs[3]["id"], "imported.log") == LOG


def test_bad_files_are_listed_while_the_rest_load(gpubench, tmp_path):
    (tmp_path / "old/index.csv").write_text("file,label\na,b\n")
    assert gpubench("import", "old", "--dry-run")[0] == 0
    assert gpubench("import", "old/index.csv")[0] == 2
    (tmp_path / "old/bad.csv").write_text(HISTORY.replace("101", "fast"))
    (tmp_path / "old/m__e.log").write_text(LOG)
    code, out, err = gpubench("import", "old", "gone")
    assert code == 2 and "Added 4 runs" in out
    for expected in ("bad.csv:3: value 'fast'", "m__e.log: no date", "Left out: old/index.csv", "gone: "):
        assert expected in err
    assert "2026-02-01, from --date" in gpubench("import", "old/m__e.log", "--date", "1 Feb 2026")[1]


def test_a_dry_run_shows_values_and_joins_and_stores_nothing(gpubench, tmp_path):
    warehouse = open_warehouse()
    store(warehouse, [result(job(environment="vulkan"), [100])])
    (tmp_path / "qwen__radv.log").write_text(LOG)
    assert "0 of 2 series continue" in gpubench("import", "--dry-run", "old")[1]
    assert gpubench("alias", "radv", "vulkan")[0] == 0
    assert gpubench("import", "--dry-run", "old")[1].count("would join box / gpu0 / vulkan / qwen") == 2
    code, out, _ = gpubench("import", "--dry-run", "--json", "qwen__radv.log")
    (run,) = json.loads(out)["runs"]
    assert (code, run["status"], run["date"], run["measurements"][0]["value"]) == (2, "ok", None, 99)
    assert count(warehouse) == 1


def test_collisions_between_logs_and_future_dates_are_reported(gpubench, tmp_path):
    (tmp_path / "old/2026-01-05/qwen__radv__ub512.log").write_text(LOG.replace("99.", "90."))
    (tmp_path / "old/history.csv").write_text(HISTORY.replace("2026-01-03", "2926-01-03"))
    err = gpubench("import", "--dry-run", "old")[2]
    assert "same series on the same date" in err and "2926-01-03 is in the future" in err


def test_a_config_gives_the_host_but_changes_no_id(gpubench, tmp_path):
    before = json.loads(gpubench("import", "--dry-run", "--json", "old")[1])["runs"]
    (tmp_path / "gpubench.yaml").write_text("hosts: {box: {environments: {cpu: {}}}}")
    after = json.loads(gpubench("import", "--dry-run", "--json", "old")[1])["runs"]
    assert [(run["id"], "box") for run in before] == [(run["id"], run["host"]) for run in after]


def test_our_result_files_load_unchanged(gpubench, tmp_path):
    ours = result(job(purpose=Purpose.MANUAL), [5])
    (tmp_path / "result.json").write_text(ours.model_dump_json())
    assert gpubench("import", "result.json")[0] == 0
    with open_warehouse().reading() as session:
        assert read_result(session, ours.id).result == ours


def test_the_three_exports_agree_and_csv_holds_no_formula(gpubench, warehouse):
    names = ['=HYPERLINK("x")', " @sum", "'-1", "a;=1", "naïve"]
    store(warehouse, [result(job(model=name), [1.25]) for name in names] + [result(job(1), [Status.TIMEOUT])])
    rows = list(csv.DictReader(io.StringIO(gpubench("export")[1])))
    assert [row["model"] for row in rows[:5]] == [f"'{name}" for name in names[:3]] + names[3:]
    assert [row["value"] for row in rows] == ["1.25"] * 5 + [""]
    documents = json.loads(gpubench("export", "--format", "json")[1])
    assert json.loads(gpubench("export", "--json", "--out", "all.parquet")[1])["rows"] == 6
    for exported in (documents, pq.read_table("all.parquet").to_pylist()):
        found = [(row["model"], row["value"], row["status"]) for row in exported]
        assert found == [*((name, 1.25, "ok") for name in names), ("qwen", None, "timeout")]
    assert documents[0]["params"] == {"n_ubatch": 512, "flash_attn": 1}
    assert len(json.loads(gpubench("export", "--json", "--since", "2026-03-02")[1])) == 1


def test_an_empty_warehouse_exports_empty_files(gpubench):
    assert (
        gpubench("export")[1].startswith("date,host,") and json.loads(gpubench("export", "--json")[1]) == []
    )
    assert gpubench("export", "--out", "none.parquet")[0] == 0 and not pq.read_table("none.parquet").num_rows


def test_parquet_without_its_extra_says_what_to_install(gpubench, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    code, _, err = gpubench("export", "--out", str(tmp_path / "all.parquet"))
    assert code == 2 and "`parquet` extra" in err and not list(tmp_path.glob("*.parquet*"))


def test_an_export_reads_back_as_its_watched_history(gpubench):
    kept = result(job(model="=m"), [7], fingerprint={"driver": "25.1"})
    store(open_warehouse(), [kept, result(job(purpose=Purpose.BISECTION), [1])])
    gpubench("export", "--out", "all.csv")
    _, out, err = gpubench("import", "--dry-run", "--json", "all.csv")
    (run,) = json.loads(out)["runs"]
    assert (run["model"], run["fingerprint"]) == ("=m", {"driver": "25.1"}) and "left out 1" in err
    assert run["measurements"][0]["joins"].startswith("box / gpu0 / radv / =m / pp512 flash_attn=1")


def test_real_history_shows_the_lasting_drop_and_not_the_dip(gpubench, shared_data):
    assert gpubench("import", shared_data / "strix-halo/timeseries.csv", "--ignore", "repo_commit")[0] == 0
    found = [
        (alert["kind"], alert["cause"], series["test"], series["first_bad_date"])
        for alert in json.loads(gpubench("check", "--json")[1])["alerts"]
        for series in alert["series"]
        if series["environment"].startswith("vulkan_amdvlk") and series["model"] == "llama-2-7b.Q4_0"
    ]
    # The same builds did no harm under radv, so the code is not blamed.
    assert found == [("regression", "unknown", "pp512", "2026-02-05")]
