import json
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.cli.main import main
from gpubench_ops.errors import InputError
from gpubench_ops.suites.vram_sweep.sweep_csv import read_sweep

HEADER = "batch_size,peak_vram_mib,status\n"
ROWS = "".join(f"{batch},{800 + 84 * batch},ok\n" for batch in (32, 64, 96, 128, 144))


@pytest.fixture
def fit(tmp_path, capsys):
    def run(content, *arguments):
        (tmp_path / "sweep.csv").write_bytes(content.encode())
        code = main(["vram", "fit", str(tmp_path / "sweep.csv"), "--json", *map(str, arguments)])
        return code, json.loads(capsys.readouterr().out)

    return run


def test_the_formula_and_the_batch_for_each_budget(fit):
    code, document = fit(HEADER + ROWS)
    assert (code, document["formula"], document["max_batch"]) == (0, "800.0 + 84 x batch", 161)
    assert document["extrapolated"]
    code, document = fit(HEADER + ROWS, "--budget-mib", 8000, "--budget-mib", 500)
    assert code == 1
    assert [advice["max_batch"] for advice in document["recommendations"]] == [85, None]


@pytest.mark.parametrize(
    "row", ["150,,OOM", "150,9000,Out of memory", "150,out_of_memory,", "150,0,CUDA OOM"]
)
def test_out_of_memory_is_a_bound_however_it_is_written(fit, row):
    _, document = fit(HEADER + ROWS + row)
    assert (document["formula"], document["max_batch"]) == ("800.0 + 84 x batch", 149)


@pytest.mark.parametrize("cell", ["", "[N/A]", "[Insufficient Permissions]", "0"])
def test_an_unreadable_peak_is_left_out(fit, cell):
    _, document = fit(f"{HEADER}{ROWS}100,{cell},ok\n")
    assert len(document["fit"]["points"]) == 5
    assert document["readings"][-1]["mib"] is None


def test_a_spreadsheets_file_reads_like_a_clean_one(fit):
    rows = ROWS.replace(",ok", "").replace(",", ";").replace("\n", ",0\r\n")
    assert fit(f"\ufeffMy sweep\r\n\r\nBatch Size;Peak VRAM MiB\r\n{rows}") == fit(HEADER + ROWS)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("32,3000,ok\n64,6000,ok\n", "sweep.csv: no formula: too few points"),
        (ROWS + "0,100,ok", "sweep.csv:7: batch_size '0'"),
        (ROWS + "8,-100,ok", "sweep.csv:7: peak_vram_mib '-100'"),
        (ROWS + "8,100,\u274c", "sweep.csv:7: status"),
        (ROWS + "8,100,maybe", "sweep.csv:7: status 'maybe'"),
    ],
)
def test_bad_input_is_named(fit, rows, cause):
    code, document = fit(HEADER + rows)
    assert code == 2
    assert cause in document["error"]


@pytest.mark.parametrize("arguments", [("--budget-mib", "nan"), ("--budget-mib", "0"), ("--declared", "144")])
def test_bad_options_are_refused(fit, arguments):
    with pytest.raises(SystemExit, match="2"):
        fit(HEADER + ROWS, *arguments)


def test_the_report_has_the_comparisons_the_table_and_the_plot(fit, tmp_path):
    (tmp_path / "old.csv").write_text(HEADER + "".join(f"{b},{800 + 70 * b}\n" for b in (32, 64, 144)))
    options = ["--previous", tmp_path / "old.csv", "--declared", "144=13200", "--out", tmp_path / "out"]
    fit(HEADER + ROWS + "100,30000,ok\n200,,oom\n", *options)
    report = (tmp_path / "out" / "vram-fit.md").read_text()
    for expected in ("**Batch 161**", "**Drifted**", "Agrees with the declared", "outlier", "a bound"):
        assert expected in report
    assert "(vram-fit.svg)" in report
    plot = ElementTree.parse(tmp_path / "out" / "vram-fit.svg").getroot()
    assert {"outlier", "out of memory at batch 200", "batch 100: 30,000 MiB"} <= set(plot.itertext())
    dots = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in plot.findall("{*}circle")]
    assert len(dots) > 6 and all(0 < x < 560 and 0 < y < 420 for x, y in dots)


@given(st.lists(st.lists(st.text("0123456789.,-e[]okmN/A ", max_size=6), min_size=3, max_size=3), max_size=5))
def test_any_cells_give_sound_readings_or_a_message(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "any-sweep.csv"
    path.write_text(HEADER + "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows))
    try:
        readings = read_sweep(path)
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert all(one.batch_size >= 1 and (one.mib is None or one.mib > 0) for one in readings)
