"""`gpubench export --format prometheus`, as real promtool reads it."""

import re
import subprocess
from datetime import UTC, datetime, time

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.records import Purpose, Status, utc_now
from tests import made
from tests.alerts.histories import add, checked, noisy, switching
from tests.conftest import REPOSITORY
from tests.needs import tool


def promtool(*words, **options):
    done = subprocess.run([tool("promtool"), *words], capture_output=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*options):
        assert main(["export", "--out", "gpubench.prom", *options]) == 0
        content = (tmp_path / "gpubench.prom").read_bytes()
        promtool("check", "metrics", input=content)
        lines = [line.rpartition(" ") for line in content.decode().split("\n") if line[:1] not in "#"]
        samples = {key: float(value) for key, _, value in lines}
        assert len(samples) == len(lines)  # promtool misses a repeat, which a collector refuses

        def values(name, **labels):
            wanted = [f'{label}="{text}"' for label, text in labels.items()]
            named = [key for key in samples if key.partition("{")[0] == f"gpubench_{name}"]
            return [samples[key] for key in named if all(label in key for label in wanted)]

        return values

    return run


def test_values_alerts_and_nights(warehouse, exported):
    history = noisy(100, 20) + noisy(88, 4)
    *_, last = add(warehouse, history, fingerprint=switching(20, driver=("570", "580")))
    add(warehouse, [1], start=24, purpose=Purpose.MANUAL)
    assert exported()("unanalysed_results") == [24]
    (alert,) = checked(warehouse).alerts
    values = exported()
    assert values("latest_value", test="pp512", params="flash_attn=1 n_ubatch=512") == history[-1:]
    assert values("open_alerts", kind="regression", severity=alert.severity) == [1]
    assert (sum(values("open_alerts")), values("unanalysed_results")) == (1, [0])
    assert values("alert_info", id=alert.id, cause="driver", host="box", state="open") == [1]
    assert values("last_night_timestamp_seconds", host="box") == [last.finished_at.timestamp()]
    age = (utc_now() - last.finished_at).total_seconds()
    assert values("last_night_age_seconds") == [pytest.approx(age, abs=600)]
    assert main(["alerts", "accept", str(alert.id)]) == 0
    values = exported()
    assert (set(values("open_alerts")), values("alert_info")) == ({0}, [])


def test_a_failure_does_not_show_the_value_of_the_night_before(warehouse, exported):
    add(warehouse, [100, Status.CRASHED, Status.DEFERRED])
    values = exported()
    assert (values("latest_value"), values("series_failing")) == ([], [1])
    assert values("series_night_timestamp_seconds") == [
        datetime.combine(made.night(1), time(), UTC).timestamp()
    ]
    assert [values("last_night_jobs", outcome=outcome) for outcome in ("ok", "failed")] == [[0], [1]]


def test_names_stay_text_and_a_suites_new_version_replaces_its_old(warehouse, exported):
    model = 'a"} 1\nfake \\n é'
    add(warehouse, [100], model=model)
    add(warehouse, [50], start=1, model=model, suite_version=99)
    assert exported()("latest_value", model=r"a\"} 1\nfake \\n é") == [50]


def test_what_is_no_longer_measured_leaves_but_a_configured_host_never_does(warehouse, exported, tmp_path):
    assert set(exported()("open_alerts")) == {0}
    add(warehouse, [1], model="deleted")
    add(warehouse, [2], start=40)
    add(warehouse, [3], host="sold")
    add(warehouse, [4], host="dead")
    hosts = "".join(f"  {name}: {{environments: {{cpu: {{}}}}}}\n" for name in ("box", "dead", "new"))
    (tmp_path / "gpubench.yaml").write_text(f"hosts:\n{hosts}")
    values = exported()
    assert (values("latest_value"), values("last_night_timestamp_seconds", host="new")) == ([2, 4, 3], [0])
    values = exported("--since", str(made.night(30)))
    assert (values("latest_value"), values("last_night_age_seconds", host="sold")) == ([2], [])
    assert len(values("last_night_age_seconds", host="dead")) == 1


def test_the_manuals_rules_are_valid_and_name_real_metrics(warehouse, exported, tmp_path):
    (rules,) = re.findall(r"(?s)```yaml\n(.*?)```", (REPOSITORY / "docs/export.md").read_text())
    (tmp_path / "rules.yaml").write_text(rules)
    promtool("check", "rules", tmp_path / "rules.yaml")
    add(warehouse, [100])
    values = exported()
    assert {bool(values(name)) for name in re.findall(r"gpubench_(\w+)", rules)} == {True}
