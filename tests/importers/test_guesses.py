"""Names that are guesses, options that are not used, and folders that were imported before."""

import shutil
from pathlib import Path

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.importers import ImportOptions, importing, read_file, survey
from gpubench_ops.records import Result
from gpubench_ops.records.earlier_releases import from_file
from gpubench_ops.warehouse.guesses import guessed_series
from gpubench_ops.warehouse.loading import load_results
from tests import made
from tests.importers.test_evidence import BATCHED, BENCHY
from tests.importers.test_logs import BANNER, CSV_HEADER, HANG, json_row
from tests.importers.test_undo import watched_values

TABLE = "date,environment,model,test,value,note\n2026-01-10,e,m,pp512,5,x\n"


@pytest.fixture
def run_import(capsys, tmp_path, monkeypatch):
    """Runs a dry run first, which must end in the same way."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importing.gate, "quarantine", lambda results: {})  # slow, and tested elsewhere

    def run(words):
        dry = main(["import", "--dry-run", *words.split()]), capsys.readouterr().err
        code, (out, err) = main(["import", *words.split()]), capsys.readouterr()
        assert dry == (code, err)
        return code, out + err

    return run


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def bench(name, speed, day=1, **fields):
    row = {
        "backends": "Vulkan",
        "avg_ts": speed,
        "samples_ts": [speed],
        "test_time": f"2026-03-0{day}T02:00:00Z",
    }
    write(name, json_row(**row | fields))


def guesses(warehouse):
    with warehouse.reading() as session:
        return len(guessed_series(session))


def as_a_release_stored(warehouse, name, text=None, **changes):
    """With its own id, and without the facts that it did not know."""
    (run,) = read_file(Path(name), ImportOptions()).runs
    facts = {"imported_from": run.result.facts["imported_from"], "reader": 2, "date_from": run.date_from}
    result = run.result.replace(**{"facts": facts} | changes)
    result = from_file(Result, result.model_dump_json())  # as the upgrade leaves it
    with warehouse.writing() as session:
        load_results(
            session, [result], {}, lambda _: {"imported.log": (text or Path(name).read_text()).encode()}
        )


def test_a_backend_names_the_environment_while_it_can_mean_only_one(run_import, warehouse):
    bench("logs/2026-03-01/run.jsonl", 10)
    bench("logs/2026-03-02/run.jsonl", 11, day=2)
    bench("logs/2026-03-02/hip.jsonl", 12, backends="ROCm")
    assert run_import("logs")[0] == 0
    shutil.copytree("logs", "copy")
    assert run_import("copy")[0] == 0
    assert (watched_values(warehouse), guesses(warehouse)) == ([10, 11, 12], 0)
    bench("big__vulkan-radv.jsonl", 20)
    assert run_import("big__vulkan-radv.jsonl")[0] == 0 and guesses(warehouse) == 1
    assert run_import("--undo big__vulkan-radv.jsonl")[0] == 0 and guesses(warehouse) == 0


@pytest.mark.parametrize("kept", [survey._KEPT_CHARACTERS, 0])
@pytest.mark.parametrize("names", [("stock/run.jsonl", "fork/run.jsonl"), ("a-radv.jsonl", "a-amdvlk.jsonl")])
def test_two_places_are_not_merged_unless_asked_and_then_not_ranked(
    run_import, warehouse, monkeypatch, names, kept
):
    monkeypatch.setattr(survey, "_KEPT_CHARACTERS", kept)
    bench(f"all/{names[0]}", 10)
    bench(f"all/{names[1]}", 20, day=2)
    bench("all/big__rocm.jsonl", 30, backends="ROCm")
    code, said = run_import("all")
    assert (code, watched_values(warehouse)) == (2, [30]) and "'vulkan' would merge" in said
    assert run_import("all --guess-names")[0] == 0
    assert (watched_values(warehouse), guesses(warehouse)) == ([10, 20, 30], 1)
    assert "--undo" in run_import(f"all/{names[0]} --env stock")[1]
    assert watched_values(warehouse) == [10, 20, 30]
    run_import("--undo all")
    for name, environment in zip(names, ("vulkan", "fork"), strict=True):
        assert run_import(f"all/{name} --env {environment}")[0] == 0
    assert (watched_values(warehouse), guesses(warehouse)) == ([10, 20], 0)


def test_an_earlier_import_or_the_config_makes_a_backend_a_guess(run_import, warehouse):
    bench("stock/run.jsonl", 10)
    bench("fork/run.jsonl", 20, day=2)
    bench("hip/run.jsonl", 30, backends="ROCm")
    assert [run_import(folder)[0] for folder in ("stock", "fork")] == [0, 2]
    write("gpubench.yaml", "hosts: {box: {gpus: {g: {}}, environments: {mine: {backend: hip}}}}")
    assert "'rocm' could be mine" in run_import("hip")[1] and watched_values(warehouse) == [10]


def test_a_run_that_nothing_names_needs_options(run_import, warehouse):
    write("2026-03-01/batched.log", BATCHED.format(100))
    code, said = run_import("2026-03-01")
    assert (code, watched_values(warehouse)) == (2, []) and "give --model and --env" in said
    assert run_import("2026-03-01 --model m --env e")[0] == 0 and watched_values(warehouse) == [80, 100]


def test_what_a_release_guessed_is_not_ranked_and_not_doubled(run_import, warehouse):
    bench("all/stock/run.jsonl", 10)
    bench("all/fork/run.jsonl", 20, day=2)
    bench("all/big__rocm.jsonl", 30, backends="ROCm")
    bench("all/other/big__rocm.jsonl", 40, day=2, backends="ROCm")
    for path in Path("all").rglob("*.jsonl"):
        as_a_release_stored(warehouse, path)
    assert guesses(warehouse) == 1
    assert run_import("all") == run_import("all") and "Added 0 runs" in run_import("all/fork --env fork")[1]
    assert watched_values(warehouse) == [10, 20, 30, 40]
    assert main(["alias", "vulkan", "radv"]) == 0 and guesses(warehouse) == 0


def test_a_file_that_a_release_misread_is_named_and_a_grown_one_loads(run_import, warehouse):
    bench("old/big__e.jsonl", 10)
    as_a_release_stored(warehouse, "old/big__e.jsonl")
    write("old/big__e.jsonl", Path("old/big__e.jsonl").read_text() + json_row(backends="Vulkan", n_prompt=8))
    write("old/2026-03-01/m__e.log", BANNER)
    as_a_release_stored(warehouse, "old/2026-03-01/m__e.log")
    bench("old/2026-03-01/m__e.csv", 50, model_filename="m.gguf")
    assert "m__e.log: an earlier release took it for a run" in run_import("old")[1]
    assert watched_values(warehouse) == [10, 11, 50]


def test_a_failure_that_a_release_read_from_its_stderr_is_not_doubled(run_import, warehouse):
    write("2026-03-01/m__e.log", BANNER + HANG)
    as_a_release_stored(warehouse, "2026-03-01/m__e.log")
    write("2026-03-01/m__e.csv", CSV_HEADER)
    assert "Added 0 runs" in run_import("2026-03-01")[1]


def test_a_moved_file_whose_date_is_read_now_is_not_doubled(run_import, warehouse):
    write("2026-01-01/chat.md", BENCHY.partition("date:")[0])
    as_a_release_stored(warehouse, "2026-01-01/chat.md", BENCHY)
    write("moved/chat.md", BENCHY)
    assert "nothing was added" in run_import("moved --env vllm")[1] and len(watched_values(warehouse)) == 5


@pytest.mark.parametrize(
    ("words", "option"),
    [
        ("run.jsonl --param ub", "--param"),
        ("run.jsonl --column value=x", "--column"),
        ("run.jsonl --ignore note", "--ignore"),
        ("run.jsonl --better lower", "--better"),
        ("result.json --env e", "--env"),
        ("result.json --date 2026-01-01", "--date"),
        ("t.csv --ignore model", "--ignore model"),
        ("t.csv --ignore note --param note", "--ignore note"),
        ("t.csv --env e --column environment=note", "--column environment"),
        ("t.csv --column build=note --column build=test", "--column"),
        ("t.csv --undo --env e", "--env"),
        ("t.csv --undo --guess-names", "--guess-names"),
    ],
)
def test_an_option_that_is_not_used_is_refused_before_anything_is_stored(
    run_import, warehouse, words, option
):
    bench("run.jsonl", 10)
    write("t.csv", TABLE)
    write("result.json", made.result(made.job(), [7]).model_dump_json())
    code, said = run_import(words)
    assert (code, watched_values(warehouse)) == (2, []) and option in said


def test_an_option_that_one_file_uses_is_taken(run_import, warehouse):
    bench("all/a.jsonl", 10)
    write("all/z.csv", TABLE)
    code, said = run_import("all --ignore note --date 2026-01-01")
    assert (code, watched_values(warehouse)) == (0, [5, 10]) and "--date changed nothing" in said


def test_many_files_are_summed_up_by_folder(run_import, capsys):
    for number in range(12):
        bench(f"all/{'ab'[number % 2]}/m{number}__e.jsonl", 10 + number, model_filename=f"m{number}.gguf")
        write(f"all/a/notes{number}.txt", "notes")
    assert main(["import", "--dry-run", "all"]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[:2] == [
        "all/a/: 6 files, 6 runs (6 new), 2026-03-01, from its contents",
        "  6 models in e",
    ]
    assert len(out.splitlines()) == 6
    assert [line.split(": not a")[0] for line in err.splitlines()] == [
        "Left out: all/a/notes0.txt and 11 more in its folder"
    ]
