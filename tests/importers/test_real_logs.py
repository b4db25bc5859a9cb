import csv

import pytest

from gpubench_ops.importers import ImportOptions, read_file
from gpubench_ops.records import Status


def results(path):
    return [run.result for run in read_file(path, ImportOptions()).runs]


def rows(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def test_markdown_logs_match_their_index(shared_data):
    index = rows(shared_data / "strix-halo/bench_md_index.csv")
    assert len(index) == 63
    for entry in index:
        (result,) = results(shared_data / "strix-halo" / entry["file"])
        assert (result.status is Status.OK) == entry["label"].startswith("ok"), entry["file"]
        assert len(result.measurements) == int(entry["table_rows"])
        assert str(result.job.night) in entry["file"]


def test_load_logs_match_their_summary(shared_data):
    summary = {f"{r['model']}__{r['env']}": r for r in rows(shared_data / "strix-halo/loadtime_summary.csv")}
    logs = list((shared_data / "strix-halo/loadtime_results").iterdir())
    assert len(logs) == 25
    for log in logs:
        (result,), entry = results(log), summary[log.stem]
        found = {(m.test, m.metric): m.value for m in result.measurements}
        assert result.job.environment.name == entry["env"]
        assert (result.status is Status.OK) == (entry["last_status"] == "0")
        if result.status is Status.OK:
            assert found["load", "load_s"] == pytest.approx(float(entry["perf_load_ms"]) / 1000)
            assert found["load", "wall_s"] == float(entry["last_elapsed_s"])
        else:
            assert ("load", "wall_s") not in found


def test_the_time_series_loses_no_row(shared_data):
    path = shared_data / "strix-halo/timeseries.csv"
    found = [m.value for result in results(path) for m in result.measurements]
    assert sorted(found) == sorted(float(row["ts_mean"]) for row in rows(path))


@pytest.mark.parametrize(
    ("name", "status", "count"),
    [
        ("llamacpp/bench_formats/2026-08_fork.json", Status.OK, 10),
        ("llamacpp/bench_formats/b6865_single_rep.jsonl", Status.OK, 10),
        ("llamacpp/bench_formats/csv_41cols.csv", Status.OK, 6),
        ("llamacpp/bench_formats/csv_41cols_header_only.csv", Status.NO_RESULT, 0),
        ("llamacpp/bench_formats/dgx_spark_cuda_tables.md", Status.OK, 92),
        ("llamacpp/bench_formats/readme_cuda.csv", Status.OK, 2),
        ("h100-vulkan/ubatch.md", Status.OK, 4),
        ("h100-vulkan/completion-c4096.log", Status.OK, 1),
        ("h100-vulkan/completion-oom.log", Status.OUT_OF_MEMORY, 0),
        ("h100-vulkan/no-gpu-visible.log", Status.CPU_FALLBACK, 0),
    ],
)
def test_formats_of_every_age(shared_data, name, status, count):
    found = results(shared_data / name)
    assert {result.status for result in found} == {status}
    assert sum(m.value is not None for result in found for m in result.measurements) == count
