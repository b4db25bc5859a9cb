from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.suites.ops.graphs import Exported, count_runs
from gpubench_ops.suites.ops.known import KnownOperations, Operation
from gpubench_ops.suites.ops.rows import parse_rows

PARAMS = "name={},type=f32,ne=[4,512,1,1],op_params=[],sources=f16[256,4,1,1],f32[256,512,1,1]{}"


def sql(params="", passed=1, time="2.5"):
    columns = "op_name, op_params, supported, passed, time_us"
    return f"INSERT INTO test_backend_ops ({columns}) VALUES ('MUL_MAT', '{params}', '1', '{passed}', '{time}');\n"


def test_a_models_operation_is_named_by_its_shapes_and_not_by_its_node():
    variants = [("node_36", ""), ("a,b (view)", ""), ("node_36", "nb[4,2048,9,9]")]
    first, renamed, strided = (parse_rows(sql(PARAMS.format(*own)))[0].name for own in variants)
    assert first == renamed != strided
    assert first[:-6] == strided[:-6] == "MUL_MAT(f16 256x4, f32 256x512) "


@pytest.mark.parametrize(
    ("said", "is_wrong", "overflowed"),
    [
        ("[MUL_MAT] ERR = 0.1 > 0.0005", True, False),
        ("[MUL_MAT] NaN at index 3 (Vulkan0=nan CPU=0.250000)", True, False),
        ("sentinel mismatch: sent_1", True, False),
        ("", True, False),
        ("[NONE] NaN at index 64 (Vulkan0=nan CPU=nan)", False, False),
        ("[NONE] NaN at index 64 (Vulkan0=nan CPU=nan) [ROPE] ERR = 0.1 > 0.0000001", True, False),
        (
            "[GATED_DELTA_NET] inf mismatch: Vulkan0=-33765298576353546638711972169592602624.000000 CPU=inf",
            True,
            True,
        ),
        ("[GATED_DELTA_NET] NaN at index 9 (Vulkan0=-nan CPU=-nan)", True, True),
    ],
)
def test_a_failed_check_is_told_from_a_fault_of_its_inputs(said, is_wrong, overflowed):
    good, row = parse_rows(f"{sql()}{said} {sql(passed=0)}")
    assert (good.complaints, bool(row.complaints), row.overflowed) == ([], is_wrong, overflowed)


@given(st.integers(0, 300), st.floats(1e-3, 1e9))
def test_output_that_is_cut_anywhere_gives_only_whole_rows(length, time):
    text = 2 * sql("ne=[1,2]", time=time)
    assert [row.time_us for row in parse_rows(text[:length])] == [time] * text[:length].count("');")


def test_runs_are_counted_by_sizes_and_names_and_a_prompts_logits_are_left_out():
    def line(rows, tokens, node):  # q8_0 weights of 4,096 columns
        weights = f"8 4096 {rows} 1 1 34 4352 {4352 * rows} {4352 * rows}"
        inputs = f"0 4096 {tokens} 1 1 4 16384 {16384 * tokens} {16384 * tokens}"
        return "MUL_MAT", Exported.read(f"29 0 {rows} {tokens} 1 1 1 0 2 {weights} {inputs} {node}")

    def node(name, *sizes, computed=1):
        out, *sources = (f"({size:>5}) [  CPU         ]" for size in sizes)
        inputs = "".join(f"0.00.290.693 D  blk.1.weight {source}" for source in sources)
        return f"0.00.290.693 D node #107 (   MUL_MAT): {name:>20} {out} use=1,c={computed}:{inputs}\n"

    exported = [line(1024, 512, "Kcur-0"), line(1024, 1, "Kcur-0"), line(1030, 1, "z-0")]
    exported += [line(8192, 512, "result_output"), line(64, 1, "unseen")]
    log = "".join(
        [
            "reserving a graph\n" + node("Kcur-0", "2M", "4M", "8M"),  # as the context was made
            "reserving a graph\n"
            + 3 * node("Vcur-1", "2M", "4M", "8M")
            + node("result_output", "16M", "34M", "8M"),
            "0.00.290.404 I pp: 2 unique ops\nreserving a graph\n",
            2 * node("Kcur-7", "4K", "4M", "16K") + node("z-3", "4K", "4M", "16K"),
            node("z-4", "4K", "4M", "16K", computed=0) + "0.00.290.404 I tg: 3 unique ops\n",
        ]
    )
    assert count_runs(exported, log) == [
        {"prompt": 3},
        {"generation": 2},
        {"generation": 1},
        {},
        {"prompt": 0, "generation": 0},
    ]
    with pytest.raises(ValueError, match="ends early"):
        Exported.read("29 0 4 1 1 1 16 0")


def test_the_heaviest_cases_run_every_night_and_the_rest_take_turns():
    listed = {f"op{n}": Operation(runs={"prompt": 2}, bytes=n) for n in range(100)}
    known, nights = KnownOperations().relisted(listed, date.min), []
    for number in range(20):
        night, chosen = date(2026, 1, 1) + timedelta(number), known.chosen(20)
        # The smallest turns out to be the slowest.
        known = known.relisted(listed, night).timed({n: int(n[2:]) or 1000 for n in chosen}, night)
        nights.append(set(chosen))
    assert {len(night) for night in nights} == {20}
    assert set.union(*nights[:9]) == set.union(*nights[10:19]) == set(listed)
    assert set.intersection(*nights[10:]) == {"op0", *(f"op{n}" for n in range(91, 100))}
