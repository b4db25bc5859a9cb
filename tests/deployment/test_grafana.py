"""The dashboard's queries on real PostgreSQL, filled in as Grafana would, by a role that may read only the views."""

import json
import re
from contextlib import closing

import pytest

from gpubench_ops.records import Status
from gpubench_ops.shipped import INCLUDE
from tests import made
from tests.alerts.histories import add, checked, noisy, switching
from tests.conftest import REPOSITORY
from tests.warehouse_fixtures import open_at

DASHBOARD = json.loads((INCLUDE / "grafana/gpubench.json").read_text())
MODEL = "qwen's 100% \\ $x"


@pytest.fixture
def ask(postgres):
    with closing(open_at(postgres.new_database())) as warehouse:
        drivers = switching(20, driver=("570", "580"))
        add(warehouse, noisy(100, 20) + noisy(88, 4), model=MODEL, fingerprint=drivers)
        add(warehouse, noisy(200, 24), model=MODEL, point=made.TG128, fingerprint=drivers)
        add(warehouse, [50, Status.CRASHED], model="other", host="spare")
        checked(warehouse)
        (grant,) = re.findall("GRANT SELECT[^`;]*", (REPOSITORY / "docs/export.md").read_text())
        with warehouse.engine.connect() as connection:
            cursor = connection.connection.cursor()
            cursor.execute(f"CREATE ROLE grafana; {grant}; SET LOCAL ROLE grafana")

            def run(sql, **chosen):
                def quoted(variable):
                    return ",".join("'" + text.replace("'", "''") + "'" for text in chosen[variable[1]])

                sql = re.sub(r"\$__timeFilter\((\w+)\)", r"\1 BETWEEN '2026-03-02T00:00:00Z' AND now()", sql)
                return cursor.execute(re.sub(r"\$\{(\w+):sqlstring\}", quoted, sql)).fetchall()

            yield run


def panels(ask, **chosen):
    return {panel["title"]: ask(panel["targets"][0]["rawSql"], **chosen) for panel in DASHBOARD["panels"]}


def test_each_query_shows_what_the_warehouse_holds(ask):
    chosen = {"host": ["box", "spare"], "model": [MODEL], "metric": ["tokens_per_s"], "test": ["pp512"]}
    variables = [one for one in DASHBOARD["templating"]["list"] if one["type"] == "query"]
    assert {one["name"]: [row[0] for row in ask(one["query"], **chosen)] for one in variables} == chosen | {
        "test": ["pp512", "tg128"]
    }
    shown = panels(ask, **chosen)
    assert shown["Open alerts"] == [(1,)]
    assert [host for host, age in shown["Since each host's last night"] if age > 0] == ["spare", "box"]
    ((_, kind, state, change, *_, first_bad, cause, changed),) = shown["Alerts"]
    assert (kind, state, round(change), first_bad) == ("regression", "open", -12, str(made.night(20)))
    assert (cause, json.loads(changed)) == ("driver", {"driver": ["570", "580"]})
    _, lines, values = zip(*shown["$test: $metric"], strict=True)
    assert list(values) == (noisy(100, 20) + noisy(88, 4))[1:]
    assert set(lines) == {"box gpu0 radv flash_attn=1 n_ubatch=512 (tokens/s, #1)"}
    assert [(row[1], row[5]) for row in shown["Failures"]] == [("spare", "crashed")]
    ((moment, text),) = ask(DASHBOARD["annotations"]["list"][0]["target"]["rawSql"], **chosen)
    assert (moment.date(), text) == (made.night(20), "box radv: driver 570 -> 580")


def test_with_nothing_to_choose_the_panels_are_empty_and_not_broken(ask):
    shown = panels(ask, host=[], model=[], metric=[], test=[])
    assert shown.pop("Open alerts") == [(0,)] and not any(shown.values())
