import json
import sys
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest
from sqlalchemy import select

from gpubench_ops.cli.main import main
from gpubench_ops.config import load_config
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.experiments.standalone import carry_out
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Environment, Job, Model, Result, new_id, utc_now
from gpubench_ops.suites.vram_sweep.assessment import assess
from gpubench_ops.suites.vram_sweep.formula import BatchRun
from gpubench_ops.suites.vram_sweep.report import report
from gpubench_ops.suites.vram_sweep.storing import store
from gpubench_ops.suites.vram_sweep.tables import VramFormulaRow
from gpubench_ops.warehouse.loading import load_results
from gpubench_ops.warehouse.results import StoredResult
from tests.alerts.histories import checked

HOLD = "import sys, time; held = b'x' * (int(sys.argv[1]) << 20); time.sleep(0.2)"


def night(warehouse, day, slope, purpose="nightly", quarantined=None):
    readings = [BatchRun(batch_size=batch, mib=800 + slope * batch) for batch in (32, 64, 128, 220)]
    job = Job(
        suite="vram_sweep",
        purpose=purpose,
        night=date(2026, 1, day),
        host="box",
        environment=Environment(name="torch", backend="cuda"),
        model=Model(name="<b>mine</b>"),
    )
    moment = datetime(2026, 1, day, tzinfo=UTC)
    facts = {"assessment": assess(readings, [14_400], {}, 8192).model_dump(mode="json")}
    result = Result(id=new_id(), job=job, status="ok", started_at=moment, finished_at=moment, facts=facts)
    with warehouse.writing() as session:
        load_results(session, [result], {})
    stored = StoredResult(result, quarantined or {})
    for _ in range(2):  # a crash makes a step run again
        store(warehouse, stored, Path())
    return stored


def versions(warehouse):
    with warehouse.reading() as session:
        return list(session.scalars(select(VramFormulaRow.version).order_by(VramFormulaRow.night)))


def test_a_version_lasts_until_the_formula_drifts_even_by_creeping(warehouse, tmp_path):
    nights = [night(warehouse, day, slope) for day, slope in enumerate([80, 80, 81, 82, 82, 70], 1)]
    assert versions(warehouse) == [1, 1, 1, 2, 2, 3]
    text = report([nights[3]], warehouse, tmp_path)
    assert "Formula version 2" in text
    assert "**Drifted** from the previous formula, `800.0 + 80 x batch`" in text
    assert "too few to verify" in text
    assert "<b>" not in text


def test_manual_and_quarantined_fits_are_compared_but_get_no_version(warehouse, tmp_path):
    night(warehouse, 1, 80)
    others = [night(warehouse, 2, 99, "manual"), night(warehouse, 3, 99, quarantined={0: "was not alone"})]
    assert versions(warehouse) == [1]
    text = report(others, warehouse, tmp_path)
    assert text.count("**Drifted**") == 2
    assert "do not rely on this:** was not alone" in text


def test_a_night_of_both_suites_from_the_config_to_the_report(tmp_path, capsys):
    hold = [sys.executable, "-c", HOLD]
    config = {
        "hosts": {"box": {"environments": {"here": {"backend": "cpu"}}}},
        "suites": {
            "vram_sweep": {
                "budgets_mib": [80],
                "workloads": {"mine": {"command": [*hold, "{batch_size}"], "batch_sizes": [10, 30, 60, 90]}},
            },
            "quantization": {
                "repeats": 1,
                "workloads": {"mine": {"f32_command": [*hold, "60"], "int8_command": [*hold, "30"]}},
            },
        },
    }
    (tmp_path / "gpubench.yaml").write_text(json.dumps(config))
    assert main(["run", "--json", "--config", str(tmp_path / "gpubench.yaml")]) == 0
    path = Path(json.loads(capsys.readouterr().out)["report"])
    text = path.read_text()
    for expected in ("Formula version 1", "Verified by running it", "## INT8 check"):
        assert expected in text
    assert "UNMET" not in text and "2,952" not in text  # those are the built-in model's
    assert len(list(path.parent.glob("vram-sweep-*.svg"))) == 1


@pytest.mark.jobs
def test_a_real_drift_raises_one_regression_and_breaks_a_declared_figure(warehouse, tmp_path):
    """Real processes, whose memory per sample a variable of the environment raises by half."""
    hold = [sys.executable, "-c", HOLD.replace("int(sys.argv[1])", "int(sys.argv[1]) * int(sys.argv[2])")]
    command = ["sh", "-c", 'exec "$@" "$MIB_EACH"', "sh", *hold, "{batch_size}"]
    workload = {"command": command, "batch_sizes": [10, 30, 60, 90], "declared_mib": {60: 140}}
    for days_ago, mib_each in ((3, 2), (2, 2), (1, 2), (0, 3)):
        assert checked(warehouse).alerts == ()
        document = {
            "hosts": {"box": {"environments": {"here": {"variables": {"MIB_EACH": mib_each}}}}},
            "suites": {"vram_sweep": {"every_days": 1, "workloads": {"mine": workload}}},
        }
        (tmp_path / "gpubench.yaml").write_text(json.dumps(document))
        config = load_config(tmp_path / "gpubench.yaml")
        plan = plan_night(config, "box", warehouse, as_of=utc_now() - timedelta(days=days_ago))
        carry_out(config, plan, spool_folder())
        load_spool(warehouse)
        follow_up_night(config, warehouse, "box", within_window=False)
    budget, regression = sorted(checked(warehouse).alerts, key=lambda alert: alert.kind)
    assert (budget.kind, [series.test for series in budget.series]) == ("budget", ["declared"])
    assert (regression.kind, regression.cause, regression.provisional) == ("regression", "environment", False)
    slope = next(series for series in regression.series if series.metric == "ram_mib_per_sample")
    assert 45 < slope.change_pct < 55
    assert versions(warehouse) == [1, 1, 1, 2]
