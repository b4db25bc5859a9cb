import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text

from gpubench_ops.errors import InputError
from gpubench_ops.records import Purpose, Run, Status
from gpubench_ops.warehouse import WarehouseUnavailable, open_warehouse
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.loading import load_results
from gpubench_ops.warehouse.migrations.draft import VERSION_TABLE, all_tables
from gpubench_ops.warehouse.results import read_log, read_result
from gpubench_ops.warehouse.tables.results import MeasurementRow, Series
from tests import made
from tests.warehouse_fixtures import free_port, open_at


def count(warehouse, table):
    with warehouse.reading() as session:
        return session.scalar(select(func.count()).select_from(table))


def only_history(warehouse):
    with warehouse.reading() as session:
        (history,) = read_histories(session, session.scalars(select(Series.id)).all()).values()
    return history


def test_migrations_give_the_tables_as_declared(warehouse):
    with warehouse.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, all_tables()) == []


def test_a_result_comes_back_whole_with_its_log(warehouse):
    job = made.job(model="x'); DROP TABLE results; --", points=(made.PP512, made.TG128))
    runs = [Run(label="one", status=Status.OK, log="one.log", detail="a NUL \0")]
    result = made.result(
        job, [100.5, Status.DEVICE_LOST], fingerprint={"driver": "580", "bios": "3"}, runs=runs
    )
    with warehouse.writing() as session:
        load_results(session, [result], {}, lambda _: {"one.log": b"text \xff"})
    with warehouse.reading() as session:
        assert read_result(session, result.id).result == result
        assert read_log(session, result.id, "one.log") == "text \ufffd"


def test_loading_twice_changes_nothing(warehouse):
    result = made.result(made.job(), [100])
    assert made.store(warehouse, [result, result]) == [result]
    assert made.store(warehouse, [result]) == []
    assert count(warehouse, MeasurementRow) == 1


def test_eight_writers_load_each_result_once(warehouse):
    results = [made.result(made.job(n, model=f"m{n % 5}"), [100]) for n in range(40)]

    def write(_):
        own = open_warehouse()
        new = [stored for result in results for stored in made.store(own, [result])]
        own.close()
        return len(new)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(write, range(8))) == 40
    assert (count(warehouse, MeasurementRow), count(warehouse, Series)) == (40, 5)


def test_a_night_is_its_latest_valid_attempt(warehouse):
    attempts = [made.result(made.job(), [v], minute=m) for m, v in enumerate([90, 100, Status.CRASHED, -1])]
    others = [made.result(made.job(purpose=p), [5], minute=9) for p in (Purpose.MANUAL, Purpose.BACKFILL)]
    made.store(warehouse, [*attempts, *others, made.result(made.job(1), [Status.DEFERRED])], gated=True)
    assert [(night.night, night.value) for night in only_history(warehouse)] == [(made.night(0), 100)]
    assert count(warehouse, MeasurementRow) == 7


def test_a_new_driver_stays_in_the_same_series(warehouse):
    made.store(warehouse, [made.result(made.job(n), [100], fingerprint={"driver": str(n)}) for n in range(2)])
    assert len(only_history(warehouse)) == 2


def test_nan_is_stored_as_null_with_a_reason(warehouse):
    made.store(warehouse, [made.result(made.job(), [math.nan])], gated=True)
    (night,) = only_history(warehouse)
    assert (night.value, night.reason, night.valid) == (None, "measured as nan", False)
    assert "not a number" in night.quarantine


def test_a_newer_format_is_refused(warehouse):
    with warehouse.writing() as session:
        session.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer gpubench"):
        open_warehouse()


def test_an_outage_does_not_show_the_password():
    with pytest.raises(WarehouseUnavailable) as outage:
        open_at(f"postgresql://me:hunter2@127.0.0.1:{free_port()}/gpubench")
    assert "hunter2" not in str(outage.value)


def test_a_file_that_is_no_database_is_named_and_left_alone(home):
    home.mkdir()
    (home / "warehouse.db").write_text("my notes" * 100)
    with pytest.raises(InputError, match=r"warehouse\.db"):
        open_warehouse()
    assert (home / "warehouse.db").read_text() == "my notes" * 100


def test_the_latest_nights_of_a_history_reach_back_to_its_own_values(warehouse):
    daily = [made.result(made.job(n, model="daily"), [100 + n]) for n in range(12)]
    values = {0: 1, 2: 2, 4: 3, 6: 4, 8: Status.CRASHED, 10: Status.CRASHED}
    failing = [made.result(made.job(n, model="failing"), [value]) for n, value in values.items()]
    by_hand = [made.result(made.job(n, model="failing", purpose=Purpose.MANUAL), [9]) for n in (7, 9, 11)]
    made.store(warehouse, [*daily, *failing, *by_hand, made.result(made.job(3, model="young"), [7])])
    with warehouse.reading() as session:
        ids = dict(session.execute(select(Series.model, Series.id)).all())
        read = read_histories(session, list(ids.values()), latest=3)
        assert read_histories(session, [], latest=3) == {}
    assert {model: [night.value for night in read[id_]] for model, id_ in ids.items()} == {
        "daily": [109, 110, 111],
        "failing": [2, 3, 4, None, None],
        "young": [7],
    }
