import json

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.records import Gpu, Purpose, Status
from gpubench_ops.reports.comparison import comparison_markdown
from gpubench_ops.runner.registry import metric_of
from gpubench_ops.suites.vram_sweep.points import MAX_BATCH
from gpubench_ops.warehouse.comparison import compare_stored
from tests import made
from tests.alerts.histories import add, noisy


def compared(warehouse, old, new):
    with warehouse.reading() as session:
        return compare_stored(session, old, new, metric_of=metric_of)


def test_hosts_and_gpus_are_never_pooled_and_each_row_says_where_it_ran(warehouse):
    for host, gpu, level in (("box", "small", 100), ("box", "large", 400), ("other", "large", 800)):
        for environment, factor in (("a", 1), ("b", 0.9)):
            add(warehouse, [level * factor] * 3, environment=environment, host=host, gpu=Gpu(name=gpu))
    comparison = compared(warehouse, "a", "b")
    rows = {row.place: (row.old, row.new) for row in comparison.series}
    assert rows == {"box / small": (100, 90), "box / large": (400, 360), "other / large": (800, 720)}
    assert "other / large / b" in comparison_markdown(comparison)


def test_environments_on_different_gpus_meet_each_gpu_apart(warehouse):
    add(warehouse, [100], environment="a", gpu=Gpu(name="small"))
    add(warehouse, [400], environment="a", gpu=Gpu(name="large"))
    add(warehouse, [200], environment="b", gpu=Gpu(name="third"))
    rows = {row.place: row.change_pct for row in compared(warehouse, "a", "b").series}
    assert rows == {"box / third against small": 100, "box / third against large": -50}


def test_shared_nights_are_paired_at_the_latest_level(warehouse):
    add(warehouse, noisy(100, 24), environment="a")
    add(warehouse, [*noisy(70, 17), *noisy(110, 3)], environment="b")
    (row,) = compared(warehouse, "a", "b").series
    assert (row.outcome, round(row.change_pct), row.design) == ("better", 10, "matched pairs")
    assert row.old_basis.nights == row.new_basis.nights == tuple(made.night(n) for n in (17, 18, 19))


def test_a_crash_is_a_row_and_a_series_of_one_side_is_listed_apart(warehouse, capsys):
    for number, (build, tg) in enumerate((("a" * 40, 50), ("b" * 40, Status.CRASHED))):
        job = made.job(number, points=(made.PP512, made.TG128))
        made.store(warehouse, [made.result(job, [1000, tg], fingerprint={"build": build})])
    add(warehouse, [5], model="rotating", fingerprint=lambda number: {"build": "a" * 40})
    for sides in (("a" * 7, "b" * 12), (str(made.night(0)), str(made.night(1)))):
        assert main(["compare", *sides, "--json"]) == 1
        document = json.loads(capsys.readouterr().out)
        assert [row["outcome"] for row in document["series"]] == ["newly failing", "undecided"]
        assert [(row["model"], row["outcome"]) for row in document["unmatched"]] == [
            ("rotating", "not measured")
        ]
    assert document.keys() >= {"by", "old", "new", "evidence"}
    released = "host environment model test metric old new outcome change_pct low_pct high_pct"
    assert document["series"][1].keys() >= set(released.split())


def test_an_import_that_joined_a_live_series_still_meets_the_other_imports(warehouse):
    imported = {"purpose": Purpose.IMPORTED, "host": "unknown", "gpu": Gpu(name="unknown")}
    add(warehouse, [100], environment="a", **imported)
    add(warehouse, [80], environment="b", **imported)
    add(warehouse, [100], environment="a", start=5)
    (row,) = compared(warehouse, "a", "b").series
    assert (row.change_pct, row.new_basis.nights) == (pytest.approx(-20), (made.night(0),))


def test_an_assumed_noise_is_stated_beside_the_number_until_the_nights_have_shown_it(warehouse):
    for model, nights in (("young", 1), ("settled", 15)):
        add(warehouse, noisy(100, nights), environment="a", model=model)
        add(warehouse, noisy(70, nights), environment="b", model=model)
    lines = comparison_markdown(compared(warehouse, "a", "b")).splitlines()
    young, settled = (next(line for line in lines if f"| {model} " in line) for model in ("young", "settled"))
    assert "%, assuming 2% noise)" in young and "assuming" not in settled
    assert "it is assumed" in lines[0]


def test_stored_results_that_cannot_rule_out_a_loss_are_no_pass(warehouse, capsys):
    add(warehouse, [100], environment="a")
    add(warehouse, [97.5], environment="b")
    assert main(["compare", "a", "b"]) == 3
    assert "try --measure or more nights" in capsys.readouterr().out
    assert main(["compare", "a", "b", "--tolerance", "10"]) == 0
    assert "if the noise is as assumed" in capsys.readouterr().out


def test_a_loss_that_a_noisier_machine_would_explain_fails_no_gate_until_the_noise_is_known(warehouse):
    for model, nights in (("young", 1), ("settled", 15)):
        add(warehouse, [100] * nights, environment="a", model=model)
        add(warehouse, [95.5] * nights, environment="b", model=model)
    rows = {row.model: (row.outcome, row.gate) for row in compared(warehouse, "a", "b").series}
    assert rows == {"young": ("undecided", "undecided"), "settled": ("worse", "fail")}


def test_the_largest_safe_batch_has_a_row_although_it_is_not_watched(warehouse):
    point = MAX_BATCH.at("budget", budget_mib=14400)
    made.store(
        warehouse, [made.result(made.job(n, points=(point,)), [size]) for n, size in enumerate((74, 50))]
    )
    (row,) = compared(warehouse, str(made.night(0)), str(made.night(1))).series
    assert (row.metric, row.old, row.new, row.gate) == ("max_batch", 74, 50, "fail")


def upgraded(warehouse):
    def fingerprint(number):
        kernel = ("6.17.1-200.fc43", "6.17.4-200.fc43", "6.18.2-100.fc43")[number // 3]
        late = str(1 + number // 6)
        return {"kernel": kernel, "firmware_mes": late, "firmware_smc": late, "driver": "Mesa 25.1"}

    add(warehouse, [100] * 6 + [80] * 3, fingerprint=fingerprint)


@pytest.mark.parametrize(
    ("old", "new", "by"),
    [
        ("6.17", "6.18", "kernel"),
        ("kernel=6.17", "kernel=6.18", "kernel"),
        ("kernel=6.17.4-200.fc43", "6.18", "kernel"),
        ("firmware_mes=1", "firmware_mes=2", "firmware_mes"),
    ],
)
def test_any_field_of_the_fingerprint_is_a_side(warehouse, capsys, old, new, by):
    upgraded(warehouse)
    assert main(["compare", old, new, "--json"]) == 1
    document = json.loads(capsys.readouterr().out)
    assert (document["by"], round(document["series"][0]["change_pct"])) == (by, -20)
    assert document["parts"][0]["changed"] == {
        "firmware_mes": ["1", "2"],
        "firmware_smc": ["1", "2"],
        "kernel": ["6.17.4-200.fc43", "6.18.2-100.fc43"],
    }
    assert document["notes"] == ["6.17 stands for 6.17.1-200.fc43 and 6.17.4-200.fc43."] * old.endswith("17")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1", "2", "firmware_mes and of firmware_smc: say which"),
        ("kernal=6.17", "kernal=6.18", "did you mean 'kernel'"),
        ("kernel=6.1", "kernel=6.18", "no stored result has the kernel '6.1'"),
        ("kernel=", "kernel=6.18", "no stored result has the kernel ''"),
        ("kernel=6", "kernel=6.18", "both name the kernel 6.18.2"),
        ("kernel=6.17", "driver=25.1", "not two of a kind"),
        ("kernel=6.18", "kernel=6.19", "no night or import has a value for the kernel '6.19'"),
    ],
)
def test_sides_that_are_unclear_are_refused(warehouse, capsys, old, new, message):
    upgraded(warehouse)
    add(warehouse, [1], purpose=Purpose.MANUAL, fingerprint=lambda number: {"kernel": "6.19"})
    assert main(["compare", old, new]) == 2 and message in capsys.readouterr().err


def test_two_hosts_are_compared_environment_by_environment(warehouse):
    for host, watts, factor in (("n1", "300", 1), ("n3", "250", 0.85), ("n4", "100", 0.1)):
        for environment, level in (("a", 100), ("b", 400)):
            fingerprint = {"power_limit_w": watts, "kernel": "6.17"}
            values = [level * factor] * 3
            add(warehouse, values, environment=environment, host=host, fingerprint=lambda _, f=fingerprint: f)
    for sides in (("host=n1", "host=n3"), ("n1", "n3")):
        comparison = compared(warehouse, *sides)
        assert {(row.environment, row.old, row.new) for row in comparison.series} == {
            ("a", 100, 85),
            ("b", 400, 340),
        }
    assert comparison.parts[0].changed == {"power_limit_w": ("300", "250")}
    assert "n3 against n1 / " in comparison_markdown(comparison)


def test_the_steps_of_drivers_that_were_tried_do_not_widen_the_next_ones_interval(warehouse):
    drivers, values = "112131144", [100, 104, 90, 101, 88, 100, 103, 85, 87]
    add(warehouse, values, fingerprint=lambda number: {"driver": drivers[number]})
    (row,) = compared(warehouse, "driver=1", "driver=4").series
    assert (row.outcome, round(row.change_pct)) == ("worse", -15)
    assert row.night_noise_pct == pytest.approx(2.2, abs=0.1)  # from moves of 3.9, 3.0 and 2.3%


def test_where_every_night_has_a_new_driver_its_moves_are_the_noise(warehouse):
    add(warehouse, [100, 90] * 8, fingerprint=lambda number: {"driver": f"nightly {number}"})
    (row,) = compared(warehouse, "driver=nightly 14", "driver=nightly 15").series
    assert row.outcome == "undecided"
