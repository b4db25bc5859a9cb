import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.records import GPU_US, KERNEL_US, PEAK_VRAM_MIB, TOKENS_PER_S, Environment, Status
from gpubench_ops.reports.markdown import number, table, text
from gpubench_ops.suites.gdn.report import gdn_report
from gpubench_ops.warehouse.results import StoredResult
from tests import made

HOSTILE = "a|b <img src=x> [c](d) *e* `f` _g_ $h$ \x1b[2J\nQ4_K_M"


def at(test, metric=TOKENS_PER_S, ubatch=512):
    return metric.at(test, n_ubatch=ubatch, flash_attn=1)


def stored(measurements, quarantined=None, facts=None, **job):
    fingerprint = {
        "build": "abc1234",
        "os": "Fedora 42",
        "kernel": "6.15",
        "ram_gib": "128",
        "driver": "Mesa 25",
    }
    result = made.result(
        made.job(**job), [1], measurements=measurements, fingerprint=fingerprint, facts=facts or {}
    )
    return StoredResult(result, quarantined or {})


def rows(markdown):
    lines = [line for line in markdown.splitlines() if line.startswith("|") and "---" not in line]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def test_the_gdn_report_has_the_setting_and_four_tables():
    measurements = [
        at("tg128").measured([[50], [70]], marks=["unstable"]),
        at("pp2048").measured([[1200]]),
        at("pp2048", PEAK_VRAM_MIB).measured([[900]]),
        at("pp512").measured([[1300]]),
        at("pp2048", ubatch=2048).failed(Status.DEVICE_LOST, "ErrorDeviceLost"),
        at("pp2048", PEAK_VRAM_MIB, 2048).unknown("its process failed"),
        at("pp512", KERNEL_US).measured([[259.42]]),
        at("pp512", GPU_US).measured([[18000]]),
    ]
    facts = {"device": "Vulkan0: Radeon", "coopmat": "KHR_coopmat", "gdn_mode": "chunked"}
    assert rows(gdn_report(stored(measurements, {3: "shared"}, facts))) == [
        ["Setting", "Value"],
        ["GPU", "Vulkan0: Radeon"],
        ["Backend, driver", "vulkan, Mesa 25"],
        ["Coopmat", "KHR_coopmat"],
        ["GDN mode", "chunked"],
        ["Model", "qwen"],
        ["Date", "2026-03-01 01:00 UTC"],
        ["Build", "abc1234"],
        ["OS", "Fedora 42, Linux 6.15"],
        ["RAM", "128 GiB"],
        ["test", "tokens/s", "range over processes"],
        ["pp512", "1,300 (quarantined)", "1,300 to 1,300 (n=1)"],
        ["pp2048", "1,200", "1,200 to 1,200 (n=1)"],
        ["tg128", "60.00 (unstable)", "50.00 to 70.00 (n=2)"],
        ["ubatch", "tokens/s", "range over processes", "peak VRAM, MiB"],
        ["512", "1,200", "1,200 to 1,200 (n=1)", "900.00"],
        ["2048", "device lost", "-", "unknown"],
        ["test", "us a sample", "range over processes"],
        ["pp512", "18,000", "18,000 to 18,000 (n=1)"],
        ["test", "us a call", "range over processes"],
        ["pp512", "259.42", "259.42 to 259.42 (n=1)"],
        ["test", "why"],
        ["pp2048 flash_attn=1 n_ubatch=2048", "ErrorDeviceLost"],
    ]


def test_depths_are_in_order_and_cpu_numbers_say_so():
    tests = ["pp512", "tg128", "pp512 @ d8192", "pp512 @ d32768"]
    measurements = [at(test).measured([[1]]) for test in reversed(tests)]
    report = gdn_report(stored(measurements, facts={"gdn_mode": None}, environment=Environment(name="cpu")))
    assert [row[0] for row in rows(report)[-4:]] == tests
    assert "CPU numbers" in report
    assert ["GDN mode", "not a GDN model"] in rows(report)


def test_users_names_stay_text():
    escaped = r"a\|b &lt;img src=x> \[c\](d) \*e\* \`f\` \_g\_ \$h\$ ?\[2J Q4_K_M"
    failed = stored([at("pp512").failed(Status.CRASHED, HOSTILE)], facts={"device": HOSTILE}, model=HOSTILE)
    assert gdn_report(failed).count(escaped) == 4


@given(st.text(st.sampled_from("a_ |\\*`[]<>&;~$\n")))
def test_any_cell_is_one_cell_and_reads_back(value):
    assert len(table(["a"], [[value]]).splitlines()) == 3
    assert not set(re.sub(r"\\.", "", text(value))) & set("|*`[]<~$")
    assert html.unescape(re.sub(r"\\(.)", r"\1", text(value))) == " ".join(value.split())


@pytest.mark.parametrize(("value", "shown"), [(29300.4, "29,300"), (293.456, "293.46"), (0.012345, "0.0123")])
def test_numbers(value, shown):
    assert number(value) == shown
