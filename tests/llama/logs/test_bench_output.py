import csv
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.llama.logs.bench_output import parse_bench
from gpubench_ops.llama.logs.bench_row import bench_test_name, bench_test_sizes

BANNER = "\x1b[32mggml_vulkan: 0 = A GPU (radv) | uma: 1 | fp16: 1 | warp size: 64\x1b[0m\n"
HEADER = "| model | backend | n_ubatch | fa | test | t/s |\n| --- | --- | --: | -: | --: | --: |\n"
FORMATS = ("md", "csv", "json", "jsonl")

sizes = st.tuples(st.integers(0, 9999), st.integers(0, 999), st.integers(0, 99999)).filter(
    lambda size: any(size[:2])
)
results = st.lists(st.tuples(sizes, st.integers(1, 10**7), st.integers(0, 10**5)), min_size=1, max_size=4)


def render(form, rows):
    fields = [
        {
            "model_type": "llama 7B",
            "backends": "Vulkan",
            "n_ubatch": 256,
            "flash_attn": 1 if form == "csv" else True,
            **dict(zip(("n_prompt", "n_gen", "n_depth"), size, strict=True)),
            "avg_ts": mean / 100,
            "stddev_ts": stddev / 100,
        }
        for size, mean, stddev in rows
    ]
    if form == "json":
        return json.dumps(fields, indent=2) + "\n"
    if form == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in fields)
    if form == "csv":
        lines = [",".join(f'"{value}"' for value in row.values()) for row in fields]
        return "\n".join([",".join(fields[0]), *lines, ""])
    return HEADER + "".join(
        f"| llama 7B | Vulkan | 256 | 1 | {bench_test_name(*size)} | {mean / 100:.2f} ± {sd / 100:.2f} |\n"
        for size, mean, sd in rows
    )


def values(text):
    return [(row.test, row.mean, row.stddev, row.params, row.model_type) for row in parse_bench(text)]


def expected(rows):
    params = {"n_ubatch": 256, "flash_attn": 1}
    return [(bench_test_name(*size), mean / 100, sd / 100, params, "llama 7B") for size, mean, sd in rows]


@pytest.mark.parametrize("form", FORMATS)
@given(rows=results, where=st.integers(0, 99), line_end=st.sampled_from(["\n", "\r\n", "\r"]))
def test_every_format_reads_the_same_with_a_banner_anywhere(form, rows, where, line_end):
    lines = render(form, rows).splitlines(keepends=True)
    lines.insert(where % (len(lines) + 1), BANNER)
    assert values("\ufeff" + "".join(lines).replace("\n", line_end)) == expected(rows)


@pytest.mark.parametrize("form", FORMATS)
def test_a_log_cut_anywhere_gives_only_whole_rows(form):
    rows = [((512, 0, 0), 123456, 789), ((0, 128, 4096), 5678, 12)]
    text = render(form, rows)
    counts = set()
    for cut in range(len(text) + 1):
        for tail in ("", "\nAborted (core dumped)\n"):
            found = values(text[:cut] + tail)
            assert found == expected(rows)[: len(found)]
            counts.add(len(found))
    assert counts == {0, 1, 2}


@given(form=st.sampled_from(FORMATS), rows=results, where=st.integers(0, 999), damage=st.text(max_size=9))
def test_damage_never_raises_or_gives_a_speed_of_zero(form, rows, where, damage):
    text = render(form, rows)
    where %= len(text)
    assert all(row.mean > 0 for row in parse_bench(text[:where] + damage + text[where + 1 :]))


@given(sizes)
def test_names_and_sizes_are_inverses(size):
    assert bench_test_sizes(bench_test_name(*size)) == size


@pytest.mark.parametrize("name", ["", "pp", "pp0", "tg-1", "pp512 @ d", "load"])
def test_a_bad_test_name_is_refused(name):
    with pytest.raises(InputError, match="not a llama-bench test"):
        bench_test_sizes(name)


@pytest.mark.parametrize("speed", ["12.50 ± 0.25", "12,50 ± 0,25", "12.50 Â± 0.25", "12.50 +/- 0.25"])
def test_old_names_and_garbled_signs(speed):
    [row] = parse_bench(f"{HEADER}| m | CPU | 1 | 0 | pp 512 | {speed} |")
    assert (row.test, row.mean, row.stddev, row.line) == ("pp512", 12.5, 0.25, 3)


@pytest.mark.parametrize("speed", ["0.00 ± 0.00", "inf ± nan", "", "-1.00 ± 0.00"])
def test_a_speed_that_is_no_speed_gives_no_row(speed):
    assert parse_bench(f"{HEADER}| m | CPU | 1 | 0 | pp512 | {speed} |") == []


def test_a_footer_names_the_build_of_its_own_table_only():
    table = render("md", [((512, 0, 0), 100, 1)])
    crashed, finished = parse_bench(f"{table}Aborted\n{table}\nbuild: 1bbec6a75 (8382)\n")
    assert (crashed.build_commit, finished.build_commit, finished.build_number) == (None, "1bbec6a75", 8382)


def test_a_result_printed_in_two_formats_counts_once():
    rows = [((512, 0, 0), 100, 1)]
    assert values(render("md", rows) + render("jsonl", rows)) == expected(rows)


def test_a_2024_row_saved_by_a_spreadsheet():
    text = "Results;;\ncuda;vulkan;use_mmap;n_prompt;n_gen;test_time;avg_ts;stddev_ts\n"
    [row] = parse_bench(text + "0;1;TRUE;0;128;2024-09-04T10:00:00Z;24,99;0,02\n;;;;;;;\n")
    assert (row.test, row.mean, row.backends, row.params) == ("tg128", 24.99, "Vulkan", {"use_mmap": 1})
    assert row.test_time == datetime(2024, 9, 4, 10, tzinfo=UTC)


def test_real_markdown_logs_have_their_indexed_rows(shared_data):
    index = list(csv.DictReader((shared_data / "strix-halo/bench_md_index.csv").read_text().splitlines()))
    assert len(index) == 63
    for entry in index:
        rows = parse_bench((shared_data / "strix-halo" / entry["file"]).read_text())
        assert len(rows) == int(entry["table_rows"]), entry["file"]
        assert {str(row.build_number or "") for row in rows} <= {entry["build_number"]}


def test_real_structured_files_agree_with_plain_readers(shared_data):
    readers = {
        ".json": json.loads,
        ".jsonl": lambda text: [json.loads(line) for line in text.splitlines() if line.strip()],
        ".csv": lambda text: list(csv.DictReader(text.splitlines())),
    }
    files = [
        *shared_data.glob("llamacpp/bench_formats/*"),
        *shared_data.glob("h100-vulkan/throughput.*"),
        *shared_data.glob("strix-halo/bench_jsonl/*/*.jsonl"),
    ]
    assert len(files) > 20
    for file in (file for file in files if file.suffix in readers and file.name != "readme_cuda.csv"):
        wanted = [
            (
                float(row["avg_ts"]),
                tuple(row.get("samples_ts", ())),
                int(row["n_ubatch"]),
                int(row["flash_attn"]),
            )
            for row in readers[file.suffix](file.read_text())
        ]
        rows = parse_bench(file.read_text())
        assert [(r.mean, r.samples, r.params["n_ubatch"], r.params["flash_attn"]) for r in rows] == wanted


def test_one_build_states_the_same_parameters_in_every_format(shared_data):
    first = {f: parse_bench((shared_data / f"h100-vulkan/throughput.{f}").read_text())[0] for f in FORMATS}
    assert first["csv"].params == first["json"].params == first["jsonl"].params
    assert first["md"].params.items() < first["csv"].params.items()


@pytest.mark.parametrize(
    ("name", "means"),
    [
        ("llama.cpp-10597_line_inside_table.txt", [154.2, 24.99]),
        ("mx-llama.cpp-2_lm_column.txt", [481.92]),
        ("llama.cpp-9312_truncated.csv", []),
    ],
)
def test_reported_oddities(shared_data, name, means):
    assert [row.mean for row in parse_bench((shared_data / "llamacpp/excerpts" / name).read_text())] == means


def test_other_tables_on_a_page_are_passed_over(shared_data):
    text = (shared_data / "llamacpp/bench_formats/dgx_spark_cuda_tables.md").read_text()
    assert len(parse_bench(text)) == text.count("±") > 0


def test_a_row_under_a_newer_header_is_read_from_both_ends():
    header = (
        "split_mode,flash_attn,repack,use_mmap,n_prompt,n_gen,test_time,avg_ns,stddev_ns,avg_ts,stddev_ts\n"
    )
    line = '"layer","1","0","512","0","2025-04-24T11:57:09Z","512000000","9","1000.5","2.5"'
    assert values(header + line) == [("pp512", 1000.5, 2.5, {"split_mode": "layer", "flash_attn": 1}, None)]
    assert not any(parse_bench(header + line[:cut]) for cut in range(len(line)))


def test_the_csv_in_llama_cpps_readme_has_such_rows(shared_data):
    rows = parse_bench((shared_data / "llamacpp/bench_formats/readme_cuda.csv").read_text())
    assert [(row.test, row.mean) for row in rows] == [("pp512", 7285.676949), ("tg128", 119.915244)]


@pytest.mark.parametrize(
    ("speed", "means"),
    [("26,945.2", [26945.2]), ("26.945,2", [26945.2]), ("26 945,2", [26945.2]), ("26,945", [])],
)
def test_a_spreadsheets_grouped_digits_and_total_row(speed, means):
    text = f"n_prompt;n_gen;test_time;avg_ts\n512;0;2026-01-02T01:00:00+05:30;{speed}\n512;0;;99\n"
    assert [(row.mean, row.test_time.day) for row in parse_bench(text)] == [(mean, 1) for mean in means]
