import json

import pytest

from gpubench_ops.cli.main import main
from tests import made
from tests.alerts.histories import add, noisy, switching


@pytest.fixture
def gpubench(warehouse, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    upgrade = switching(20, driver=("570", "580"), build=("aaaaaaa", "aaaaaaa"))
    add(warehouse, noisy(100, 20) + noisy(90, 10), fingerprint=upgrade)
    add(warehouse, noisy(120, 30), environment="rocm", fingerprint=upgrade)

    def run(*arguments):
        code = main([*arguments, "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


def test_check_exits_1_until_the_regression_is_accepted(gpubench):
    code, listing = gpubench("check")
    (alert,) = listing["alerts"]
    assert (code, alert["kind"], alert["cause"], alert["changed"]) == (
        1,
        "regression",
        "driver",
        {"driver": ["570", "580"]},
    )
    expected = {
        "host": "box",
        "environment": "radv",
        "model": "qwen",
        "test": "pp512",
        "metric": "tokens_per_s",
    }
    expected |= {"first_bad_date": str(made.night(20)), "change_pct": pytest.approx(-10, abs=1)}
    assert {name: alert["series"][0][name] for name in expected} == expected
    for action, code in [
        (["ack"], 1),
        (["mute", "--until", "2999-01-01"], 0),
        (["reopen"], 1),
        (["accept"], 0),
    ]:
        assert gpubench("alerts", action[0], str(alert["id"]), *action[1:])[0] == 0
        assert gpubench("check")[0] == code
    assert [listed["state"] for listed in gpubench("alerts", "--all")[1]["alerts"]] == ["accepted"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["alerts", "ack", "99"], "no alert 99"),
        (["alerts", "ack", "x"], "is a number"),
        (["alerts", "mute", "1", "--until", "2001-01-01"], "not in the future"),
        (["alerts", "exclude", "%%%%%%"], "no result has"),
        (["compare", "radv", "nonesuch"], "'nonesuch'"),
        (["compare", "radv", "570"], "two of a kind"),
        (["compare", "570", "580", "--host", "box"], "--host chooses how to measure"),
        (["compare", "570", "580", "--max-pairs", "0"], "--max-pairs chooses how to measure"),
        (["compare", "570", "580", "--env", "radv", "--env", "rocn"], "did you mean 'rocm'"),
        (["bisect", "1", "--flag", "fa=0"], "--flag needs --good and --bad"),
        (["bisect", "1", "--test", "pp512"], "--test needs --good and --bad"),
        (["check", "--host", "box"], "--host needs --confirm"),
        (["alerts", "ack", "1", "--until", "2101-01-01"], "--until is for mute"),
        (["alerts", "show", "1", "--note", "seen"], "--note is for ack"),
        (["alerts", "show", "1", "--all"], "--all is for list"),
        (["alerts", "deliver", "1"], "takes no id"),
        (["alias", "--of", "model"], "--of needs the names"),
    ],
)
def test_bad_usage_says_why(gpubench, arguments, cause):
    code, answer = gpubench(*arguments)
    assert code == 2
    assert cause in answer["error"]


def test_compare_takes_drivers_environments_and_dates(gpubench):
    def outcomes(*arguments):
        code, comparison = gpubench("compare", *arguments)
        return (
            code,
            comparison["by"],
            {series["environment"]: series["outcome"] for series in comparison["series"]},
        )

    assert outcomes("570", "580", "--env", "radv") == (1, "driver", {"radv": "worse"})
    assert outcomes("radv", "rocm") == (0, "environment", {"rocm": "better"})
    code, by, found = outcomes(str(made.night(3)), str(made.night(23)))
    assert (code, by, found["radv"]) == (1, "date", "worse")
    assert found["rocm"] in ("same", "undecided")
