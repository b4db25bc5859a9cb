import pytest
from sqlalchemy import select, text, update

from gpubench_ops.errors import InputError
from gpubench_ops.records import TOKENS_PER_S, Gpu, Purpose
from gpubench_ops.warehouse.history import HISTORY_ID, read_histories
from gpubench_ops.warehouse.joining import set_alias
from gpubench_ops.warehouse.tables.results import MeasurementRow, ResultRow
from tests.made import job, result, store


def imported(number, value, *, params=None, host="unknown", **names):
    point = TOKENS_PER_S.at("pp512", **(params or {}))
    place = {"host": host, "gpu": Gpu(name="unknown")}
    return result(job(number, purpose=Purpose.IMPORTED, points=[point], **place, **names), [value])


def histories(warehouse):
    """Each history's values, which the SQL view must agree with."""
    with warehouse.reading() as session:
        read = read_histories(session, session.scalars(select(HISTORY_ID).distinct()).all())
        viewed = session.execute(text("SELECT history_id, value FROM nightly_history ORDER BY 1, date")).all()
    assert viewed == [(key, night.value) for key in sorted(read) for night in read[key] if night.valid]
    return sorted([night.value for night in nights] for nights in read.values())


def alias(warehouse, *names):
    with warehouse.writing() as session:
        return set_alias(session, *names)


@pytest.mark.parametrize("order", [1, -1])
def test_imports_join_on_what_they_state_whichever_comes_first(warehouse, order):
    old = [
        imported(0, 1),
        imported(1, 2, params={"flash_attn": 1}, host="box"),
        imported(0, 7, params={"flash_attn": 0}),
        imported(0, 8, host="other"),
    ]
    for batch in [old, [result(job(2), [3])]][::order]:
        store(warehouse, batch)
    assert histories(warehouse) == [[1, 2, 3], [7], [8]]


def test_an_import_that_fits_two_live_series_joins_neither(warehouse):
    store(warehouse, [imported(0, 1), result(job(1), [2]), result(job(1, host="x", purpose="manual"), [9])])
    assert histories(warehouse) == [[], [1, 2]]
    store(warehouse, [result(job(1, host="x"), [3])])
    assert histories(warehouse) == [[1], [2], [3]]


def test_aliases_chain_are_analysed_again_and_can_be_undone(warehouse):
    store(warehouse, [imported(0, 1, environment="a"), result(job(1, environment="b"), [2])])
    with warehouse.writing() as session:
        session.execute(update(ResultRow).values(analysed=True))
    assert alias(warehouse, "environment", "a", "b") == 1
    with warehouse.reading() as session:
        assert not any(session.scalars(select(ResultRow.analysed)))
    alias(warehouse, "environment", "b", "radv")
    store(warehouse, [result(job(2), [3])])
    assert histories(warehouse) == [[1, 2, 3]]
    with pytest.raises(InputError, match="already stands for"):
        alias(warehouse, "environment", "radv", "a")
    alias(warehouse, "environment", "b", None)
    assert histories(warehouse) == [[1, 2], [3]]


def test_the_view_takes_each_nights_latest_valid_attempt(warehouse):
    store(warehouse, [imported(0, 1), *(result(job(0), [value], minute=value) for value in (2, 3, 4))])
    with warehouse.writing() as session:
        session.execute(update(MeasurementRow).where(MeasurementRow.value == 4).values(quarantine="busy"))
    assert histories(warehouse) == [[3]]
