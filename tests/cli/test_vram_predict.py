import json

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.memory.layout import memory_layout
from gpubench_ops.records import Purpose, Status
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.loading import load_results
from tests.llama.gguf_models import write_gguf
from tests.llama.simulated_sweeps import simulated_sweep


@pytest.fixture
def layout(gdn_model):
    return memory_layout(read_metadata(gdn_model))


@pytest.fixture
def predict(gdn_model, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, model=gdn_model, code=0):
        context = [] if "--ctx" in flags else ["--ctx", "6144"]
        assert main(["vram", "predict", str(model), "--json", *context, *flags]) == code
        return json.loads(capsys.readouterr().out)

    return run


def store(*results, quarantine=None):
    warehouse = open_warehouse()
    with warehouse.writing() as session:
        load_results(session, results, quarantine or {})
    warehouse.close()


def test_metadata_alone(predict):
    answer = predict()
    assert (answer["model_mib"], answer["kv_mib"], answer["recurrent_mib"]) == (5.68, 3, 0.21)
    assert answer["total_mib"] == pytest.approx(8.89 + answer["overhead_mib"], abs=0.02)
    assert (answer["calibrated_by"], answer["fits"]) == (None, None)
    assert predict("--kv-type", "Q8_0", "--parallel", "2")["kv_mib"] == 1.59


def test_the_text_says_what_fits(gdn_model, capsys):
    assert main(["vram", "predict", str(gdn_model), "--budget-mib", "830"]) == 0
    text = capsys.readouterr().out
    for words in (
        "context 32,768",
        "does not fit in 830 MiB",
        "largest context that fits is",
        "not calibrated",
    ):
        assert words in text


def test_the_newest_whole_valid_sweep_calibrates(warehouse, predict, layout):
    held = simulated_sweep(layout, 400, day=4)
    store(
        simulated_sweep(layout, 100),
        simulated_sweep(layout, 200, day=2),
        simulated_sweep(layout, 300, day=3, purpose=Purpose.BISECTION),
        held,
        simulated_sweep(layout, 500, day=5, status=Status.DEFERRED),
        quarantine={(held.id, position): "shared the GPU" for position in range(4)},
    )
    answer = predict()
    assert (answer["overhead_mib"], answer["notes"]) == (200, [])
    assert "2026-01-02" in answer["calibrated_by"]


def test_the_hungriest_environment_is_used_unless_one_is_named(predict, layout):
    store(simulated_sweep(layout, 100), simulated_sweep(layout, 600, name="rocm"))
    assert (predict()["overhead_mib"], predict("--env", "radv")["overhead_mib"]) == (600, 100)
    assert "radv on box" in predict("--env", "cuda", code=2)["error"]
    assert "no sweep for other" in predict("--host", "other", code=2)["error"]


def test_host_memory_is_never_taken_for_vram(predict, layout):
    store(simulated_sweep(layout, 100, name="cpu"))
    assert predict()["calibrated_by"] is None
    named = predict("--env", "cpu")
    assert (named["memory"], named["overhead_mib"]) == ("host", 100)


def test_a_sweep_of_another_file_is_not_used(predict, layout):
    store(simulated_sweep(layout.replace(weight_bytes=1), 100))
    assert predict()["calibrated_by"] is None


def test_no_context_that_ran_out_of_memory_is_recommended(predict, layout):
    store(simulated_sweep(layout, 100, fails_at=8192))
    answer = predict("--budget-mib", "9000", "--ctx", "8000")
    assert (answer["fits"], answer["max_context"]) == (False, 7936)
    assert "ran out of memory at a context of 8,192" in " ".join(answer["notes"])


def test_a_warehouse_outage_leaves_the_estimate(predict, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUBENCH_WAREHOUSE", f"sqlite:///{tmp_path}/no/such/folder.db")
    assert predict()["kv_mib"] == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ctx", "0"], "context must be"),
        (["--kv-type", "q3"], "choose from"),
        (["--budget-mib", "-1"], "positive"),
    ],
)
def test_bad_values(predict, flags, words):
    assert words in predict(*flags, code=2)["error"]


def test_an_unknown_architecture_gets_no_number(predict, tmp_path):
    assert "'novel' is not known" in predict(model=write_gguf(tmp_path / "m.gguf", "novel"), code=2)["error"]


def test_the_server_has_four_slots_in_one_cache_and_takes_flags(predict):
    alone, served = predict(), predict("--server")
    assert served["kv_mib"] == alone["kv_mib"]
    assert served["recurrent_mib"] == pytest.approx(4 * alone["recurrent_mib"], abs=0.03)
    assert predict("--server", "--flag", "ctk=q8_0", "--flag", "ctv=q8_0")["kv_mib"] == 1.59
    assert "combinations" in predict("--server", "--flag", "ub=256,512", code=2)["error"]


def test_each_gpu_is_held_to_its_own_budget(predict):
    split = ("--server", "--flag", "ts=1/1")
    shares = [gpu["total_mib"] for gpu in predict(*split)["gpus"]]
    assert sum(shares) == pytest.approx(predict(*split)["total_mib"], abs=0.02)
    assert predict(*split, "--budget-mib", "2000/2000")["fits"] is True
    assert predict(*split, "--budget-mib", f"90000/{shares[1] - 1}")["fits"] is False
    assert [gpu["budget_mib"] for gpu in predict(*split, "--budget-mib", "4000")["gpus"]] == [2000, 2000]
    assert "3 budgets need" in predict(*split, "--budget-mib", "1/2/3", code=2)["error"]


def test_what_fits_only_in_a_current_build_needs_the_builds_number(predict):
    budget = ("--server", "--budget-mib", str(predict("--server")["total_mib"] + 1))
    assert predict(*budget, code=3)["fits"] is None
    assert (predict(*budget, "--build", "9222")["fits"], predict(*budget, "--build", "9460")["fits"]) == (
        False,
        True,
    )


def test_several_contexts_give_a_table(predict, gdn_model, capsys):
    both = ("--ctx", "6144", "--ctx", "12288")
    assert [one["kv_mib"] for one in predict(*both)["predictions"]] == [3, 6]
    assert "cannot vary it" in predict(*both, "--flag", "c=512", code=2)["error"]
    assert (
        main(["vram", "predict", str(gdn_model), "--ctx", "512", "--ctx", "32768", "--budget-mib", "830"])
        == 0
    )
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:4]]
    assert [(row[0], row[-1]) for row in rows] == [("context", "fits"), ("512", "yes"), ("32,768", "no")]


def test_a_lower_bound_never_fits_and_does_not_exit_0(predict):
    answer = predict("--flag", "lora=adapter.gguf", "--budget-mib", "90000", code=3)
    assert (answer["lower_bound"], answer["fits"], answer["max_context"]) == (True, None, None)
    assert "none.gguf" in predict("--server", "--flag", "md=none.gguf", code=2)["error"]
