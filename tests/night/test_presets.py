"""Presets through whole nights, on the made-up machine."""

import json
from datetime import date, timedelta

import pytest
from sqlalchemy import select

from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.alerts.wording import body, title
from gpubench_ops.cli.main import main
from gpubench_ops.doctor import examine
from gpubench_ops.errors import InputError
from gpubench_ops.experiments.backfill.planning import plan_backfill
from gpubench_ops.experiments.choice import Choice
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.night.planning import plan_night
from gpubench_ops.records import Status, utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.tables.results import Series
from tests.fake_machine import HOST, SMALL_GDN, at_one, stored_results

NIGHT = date(2026, 3, 1)
KV = {"kv": {"flags": {"ctk": ["f16", "q8_0", "q4_0"]}}}


def planned(config):
    return plan_night(config, HOST, None, as_of=utc_now(), resolve=False)


def all_series():
    with open_warehouse().reading() as session:
        return session.scalars(select(Series).filter_by(metric="tokens_per_s", test="pp8")).all()


def test_a_case_runs_under_each_matching_preset_in_place_of_the_defaults(machine):
    machine.add_models("moe-A3B")
    offload = {"models": ["*a3b"], "flags": {"-ncmoe": [10, 20], "--cache-type-k": "q8_0"}}
    before = planned(machine.write_config())
    after = planned(machine.write_config(presets={"offload": offload}))
    assert [(job.model.name, job.flags) for job in after.jobs] == [
        ("moe-A3B", {"n_cpu_moe": 10, "type_k": "q8_0"}),
        ("moe-A3B", {"n_cpu_moe": 20, "type_k": "q8_0"}),
        ("qwen", {}),
    ]
    assert after.hours == pytest.approx(1.5 * before.hours)
    both = planned(
        machine.write_config(presets={"offload": offload, "plain": {}, "same": {"flags": {"ub": 512}}})
    )
    assert [job.case for job in both.jobs if not job.flags] == [job.case for job in before.jobs]
    assert len(both.jobs) == 4


def test_axes_past_the_limit_are_refused_with_the_count(machine):
    axes = {name: list(range(1, 101)) for name in ("ncmoe", "t", "b", "ub", "mg")}
    with pytest.raises(
        InputError, match=r"gpubench.yaml.*presets: .*10,000,000,000 combinations.*limit is 256"
    ):
        machine.write_config(presets={"wide": {"flags": axes}})


@pytest.mark.parametrize(
    ("preset", "words"),
    [
        ({"flags": {"ncmoe": "ten"}}, "presets.p.flags: ncmoe takes a whole number"),
        ({"flags": {"ctk": "q8_0", "cache-type-k": "q4_0"}}, "another of these flags"),
        ({"flags": {"ctk": []}}, "empty list"),
        ({"suites": ["conv"]}, "presets.p.suites: 'conv' matches none"),
        ({"environments": ["radw"]}, "did you mean 'radv'"),
    ],
)
def test_a_bad_preset_is_named(machine, preset, words):
    with pytest.raises(InputError, match=words):
        machine.write_config(presets={"p": preset})


def test_a_sweep_keeps_the_default_series_and_ends_in_a_ranking(machine):
    machine.run_night(NIGHT)
    (default,) = all_series()
    machine.set_driver("radv", "Mesa 25.1", slow_when="type-k f16|^(?!.*type-k)")
    machine.write_config(presets=KV)
    report = machine.run_night(NIGHT + timedelta(1)).report.read_text()
    series = {one.params.get("type_k"): one.id for one in all_series()}
    assert (series.keys(), series[None]) == ({None, "q8_0", "q4_0"}, default.id)
    ranking = report[report.index("The fastest settings") :]
    assert [line for line in ranking.splitlines() if line.startswith("**")] == [
        "**Prompts: pp8**",
        "**Generation: tg4**",
    ]
    rows = [
        [cell.strip() for cell in line.split("|")[1:4]] for line in ranking.splitlines() if line[:1] == "|"
    ]
    assert rows[2:5] == [
        ["type_k=q8_0", "1,000", "leads"],
        ["type_k=q4_0", "1,000", "not separated, +0.0%"],
        ["the defaults", "500.00", "behind, -50.0%"],
    ]
    assert "\n    llama-server --model " in ranking
    assert "--flash-attn on --cache-type-k q8_0" in ranking


def test_every_llama_suite_takes_the_flags_and_an_offload_is_no_fall_back(machine):
    suites = {
        "gdn": SMALL_GDN,
        "load_time": {"repeats": 1, "states": ["warm"]},
        "llama_memory": {"contexts": [64, 128], "sweep_ubatches": []},
    }
    machine.write_config(suites=suites, presets={"p": {"flags": {"ngl": [0, 2], "ctk": "q8_0", "delay": 1}}})
    summary = machine.run_night(NIGHT)
    assert not summary.red
    assert {call[0] for call in machine.calls} == {"llama-bench", "llama-completion"}
    for call in machine.calls:
        assert "--cache-type-k q8_0" in " ".join(call)
        assert call[call.index("--n-gpu-layers") + 1] in ("0", "2")
        assert ("--delay" in call) == (call[0] == "llama-bench")
    assert "load_time runs has no flag for delay" in summary.report.read_text()


def test_a_flag_that_no_program_knows_is_a_problem_and_unsupported(machine):
    config = machine.write_config(presets={"p": {"flags": {"warp-drive": "true"}}})
    (found,) = [check for check in examine(config, HOST) if check.state == "problem"]
    assert (found.subject, found.finding) == ("presets in radv", "no program's --help lists warp-drive")
    assert machine.run_night(NIGHT).red
    assert [result.status for result in stored_results()] == [Status.UNSUPPORTED]
    assert not machine.calls


def test_doctor_asks_a_built_llama_cpp_once_there_is_one(machine):
    machine.commit(at_one(NIGHT) - timedelta(hours=1))
    machine.add_environment("radv", builds=True)
    config = machine.write_config(presets={"p": {"flags": {"warp-drive": 9}}})

    def states():
        return [check.state for check in examine(config, HOST) if check.subject == "presets in radv"]

    assert states() == ["warning"]
    machine.run_night(NIGHT)
    assert states() == ["problem"]


@pytest.mark.parametrize("reported", [{"flash_attn": 0}, {"type_k": "q4_0"}, {"n_cpu_moe": 4}])
def test_a_wrapper_that_changes_a_setting_gives_no_number(machine, reported):
    machine.set_driver("radv", "Mesa 25.1", reports=json.dumps(reported))
    machine.run_night(NIGHT)
    (result,) = stored_results()
    assert result.status is Status.ENVIRONMENT_ERROR
    assert "llama.cpp reports {}={}".format(*next(iter(reported.items()))) in result.detail
    assert not any(m.value for m in result.measurements)


def test_a_slowdown_under_one_preset_is_named_and_the_others_hold(machine, capsys):
    machine.add_environment("radv", builds=True)
    config, first = machine.write_config(gdn={"generations": []}, presets=KV), utc_now().date() - timedelta(3)
    for day in range(4):
        moment = at_one(first + timedelta(day)) - timedelta(hours=5)
        good = machine.commit(moment)
        if day == 3:
            culprit = machine.commit(moment + timedelta(hours=1), slow_when="q8_0")
            machine.commit(moment + timedelta(hours=2), slow_when="q8_0")
        machine.run_night(first + timedelta(day))
        follow_up_night(config, open_warehouse(), HOST, within_window=False)
    with open_warehouse().reading() as session:
        (alert,) = list_alerts(session).alerts
    assert f"-50.0% (radv, qwen, type_k=q8_0): commit {culprit[:12]}" in title(alert)
    assert "Did not move under: type_k=f16; type_k=q4_0" in body(alert, "")
    assert alert.changed["build"] == (good, culprit)
    assert main([*alert.reproduce.split()[1:], "--json"]) == 1
    row, *output = json.loads(capsys.readouterr().out)["series"]
    assert (row["outcome"], "type_k=q8_0" in row["test"]) == ("worse", True)
    assert [checked["outcome"] for checked in output] == ["same"] * 3
    machine.set_driver("radv", "Mesa 25.2")
    backfill = plan_backfill(config, HOST, open_warehouse(), as_of=at_one(first), choice=Choice())
    assert [job.flags.get("type_k") for job in backfill.plan.jobs] == [None, "q8_0", "q4_0"]


def test_the_command_line_needs_no_config(machine, monkeypatch, tmp_path, capsys):
    monkeypatch.delenv("GPUBENCH_CONFIG")
    monkeypatch.setenv("FAKE_DRIVER", str(machine.folder / "radv.driver"))
    monkeypatch.chdir(tmp_path)
    where = [
        "--bin-dir",
        str(machine.folder / "own"),
        "--model",
        str(machine.folder / "models"),
        "--out",
        "out",
    ]
    options = ["--flag", "ctk=f16,q8_0", "--flag", "fa=0", "--prompts", "16", "--repeats", "2"]
    assert main(["run", "gdn", *where, *options, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [one["flags"] for one in results] == [{"flash_attn": 0}, {"flash_attn": 0, "type_k": "q8_0"}]
    for result in results:
        assert [(m["test"], len(m["samples"])) for m in result["measurements"] if m["watched"]] == [
            ("pp16", 2)
        ]
    for bad in (["--flag", "ncmoe=x"], ["--repeats", "0"], ["--prompts", "-1"], ["--preset", "none"]):
        assert main(["run", "gdn", *where, *bad]) == 2


def log_of(folder, name, **settings):
    row = {"build_commit": "abc1234", "backends": "Vulkan", "gpu_info": "GPU", "model_filename": "qwen.gguf"}
    row |= {"n_prompt": 8, "n_gen": 0, "avg_ts": 900 + len(name), "test_time": "2026-02-01T00:00:00Z"}
    row |= {"n_ubatch": 512, "flash_attn": 1, "type_k": "f16", "n_threads": 16, "fit_target": 0, **settings}
    (folder / f"{name}.jsonl").write_text(json.dumps(row))
    return str(folder / f"{name}.jsonl")


def test_an_import_joins_the_series_with_its_own_settings(machine, tmp_path):
    presets = {"kv": {"flags": {"ctk": "q8_0", "t": [4, 8]}}, "ub": {"flags": {"ngl": 3}}}
    machine.write_config(presets=presets)
    machine.run_night(NIGHT)
    logs = [
        log_of(tmp_path, "a"),
        log_of(tmp_path, "bb", type_k="q8_0", n_threads=8),
        log_of(tmp_path, "ccc", n_gpu_layers=3),
        log_of(tmp_path, "dddd", n_gpu_layers=3, fit_target=1024),
    ]
    assert main(["import", *logs, "--env", "radv"]) == 0

    def joined():
        series = {one.id: one for one in all_series()}
        heads = (series.get(one.joins_id) for one in series.values() if one.imported)
        labels = (
            head and head.test_label.replace("flash_attn=1 ", "").replace(" n_ubatch=512", "")
            for head in heads
        )
        return sorted(labels, key=str)

    assert joined() == [None, None, "pp8 n_gpu_layers=3", "pp8 n_threads=8 type_k=q8_0"]
    machine.write_config(presets=presets | {"plain": {}, "no-fa": {"flags": {"fa": 0}}})
    machine.run_night(NIGHT + timedelta(1))
    assert joined() == [None, "pp8", "pp8 n_gpu_layers=3", "pp8 n_threads=8 type_k=q8_0"]
