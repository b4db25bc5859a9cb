from datetime import date

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.records import Status

HEADER = "date,environment,model,test,metric,value"
ROWS = [
    f"2026-01-0{day},radv,m,{test},tokens_per_s,{day}.5" for day in (1, 2, 3) for test in ("pp512", "tg128")
]


def table(*rows, more=""):
    return "\n".join([HEADER + more, *rows])


def test_a_plain_table_needs_no_options(read):
    (run,), warnings = read("h.csv", table(ROWS[0] + ",h1,25.1,6.8,n", more=",host,driver,kernel,My Note"))
    result = run.result
    assert (result.job.suite, result.job.host, result.job.night) == ("gdn", "h1", date(2026, 1, 1))
    assert result.fingerprint.flat() == {"driver": "25.1", "kernel": "6.8", "my_note": "n"}
    assert [(m.test, m.value, m.better) for m in result.measurements] == [("pp512", 1.5, "higher")]
    assert not warnings


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.permutations(ROWS + ROWS[:2]))
def test_ids_survive_sorting_repeats_and_new_nights(read, rows):
    before = {run.result.id for run in read("a.csv", table(*ROWS[:4]))[0]}
    runs, warnings = read("b.csv", table(*rows).replace(",", ";").replace(".", ","))
    assert len(runs) == 3 and before < {run.result.id for run in runs} and not warnings


def test_colliding_rows_are_reported_unless_a_parameter_parts_them(read):
    text = table(ROWS[0] + ",512", ROWS[0] + "5,256", more=",ub")
    runs, (warning,) = read("h.csv", text)
    assert "lines 2 and 3" in warning and "differ in ub" in warning
    assert max(runs, key=lambda run: run.result.started_at).result.measurements[0].value == 1.55
    (run,), warnings = read("h.csv", text, params=("ub",))
    assert [m.params for m in run.result.measurements] == [{"n_ubatch": 256}, {"n_ubatch": 512}]
    assert not warnings


def test_names_that_look_alike_are_reported(read):
    _, (warning,) = read("h.csv", table(ROWS[0], ROWS[2].replace("radv", "RADV")))
    assert "'radv' and 'RADV' make separate series" in warning


def test_other_column_names_and_missing_columns(read):
    text = "Day,Toolbox,test,Speed,value,note\n2026-01-01,radv,PP 512,7,x,y\n"
    columns = {"date": "day", "environment": "Toolbox", "value": "speed"}
    (run,), _ = read("h.csv", text, columns=columns, model="m", ignore=("note",))
    assert [(m.test, m.metric, m.value) for m in run.result.measurements] == [("pp512", "tokens_per_s", 7)]
    assert "note" not in run.result.fingerprint.flat()
    with pytest.raises(InputError, match=r"lacks date.*--column date=NAME"):
        read("h.csv", text, model="m")


def test_failures_gaps_and_load_times(read):
    rows = ["2026-01-01,e,m,pp512,tokens_per_s,0,oom", "2026-01-02,e,m,cold,load_s,,ok"]
    (failed, gap), _ = read("h.csv", table(*rows, more=",status"))
    assert (failed.result.status, failed.result.measurements[0].value) == (Status.OUT_OF_MEMORY, None)
    assert (gap.result.status, gap.result.job.suite) == (Status.OK, "imported_load_time")
    assert gap.result.measurements[0].reason == "the table gives no value"


@pytest.mark.parametrize(
    ("metric", "better"), [("latency_ms", "lower"), ("images/s", "higher"), ("build_time_s", "lower")]
)
def test_a_metrics_name_can_give_its_direction(read, metric, better):
    assert read("h.csv", table(f"2026-01-01,e,m,t,{metric},1"))[0][0].result.measurements[0].better == better


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (",e,m,t,load_s,1,", {}, "h.csv:3: the date is empty"),
        ("2026-01-01,,m,t,load_s,1,", {}, "h.csv:3: the environment is empty"),
        ("2026-01-01,e,m,t,load_s,fast,", {}, "h.csv:3: value 'fast' is not a number"),
        ("2026-01-01,e,m,t,load_s,1,MiB", {}, "load_s is in s, not 'MiB'"),
        ("2026-01-01,e,m,t,score,1,", {}, "--better"),
        ("2026-01-01,e,m,t,images_s,1,", {}, "--better"),
        (ROWS[1], {"params": ("threads",)}, "names the column 'threads'"),
    ],
)
def test_a_bad_row_refuses_the_file(read, row, options, message):
    with pytest.raises(InputError, match=message):
        read("h.csv", table(ROWS[0], row, more=",unit"), **options)
