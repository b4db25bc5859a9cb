import pytest

from gpubench_ops.analysis.attribution import cause_of, changed_fields
from gpubench_ops.records import Fingerprint


def test_unknown_on_either_side_is_no_change():
    old = {"driver": "570", "kernel": "6.8", "os": "a", "cpu": None, "variables": ""}
    new = {"driver": "580", "image": "x", "os": "a", "cpu": "b", "variables": "A=1"}
    assert changed_fields(old, new) == {"driver": ("570", "580"), "variables": ("", "A=1")}


def test_an_abbreviated_commit_is_the_same_build():
    assert not changed_fields({"build": "3c585b3"}, {"build": "3c585b3a9f"})
    assert changed_fields({"build": "807"}, {"build": "8070"})
    assert changed_fields({"build": "3c585b3"}, {"build": "3c585b3-dirty"})


@pytest.mark.parametrize(
    ("fields", "cause", "once_code_is_cleared"),
    [
        ("", "unknown", "unknown"),
        ("build", "code", "unknown"),
        ("build driver", "unknown", "driver"),
        ("driver gpu_name capabilities", "driver", "driver"),
        ("gpu_name", "host", "host"),
        ("capabilities", "environment", "environment"),
        ("image build toolchain", "environment", "environment"),
        ("image build kernel", "unknown", "unknown"),
        ("build model_hash", "unknown", "environment"),
        ("kernel power_limit_w", "host", "host"),
        ("driver kernel", "unknown", "unknown"),
        ("build bios", "unknown", "unknown"),
    ],
)
def test_causes(fields, cause, once_code_is_cleared):
    changed = dict.fromkeys(fields.split(), ("a", "b"))
    assert (cause_of(changed), cause_of(changed, code_cleared=True)) == (cause, once_code_is_cleared)


def test_every_fingerprint_field_has_a_cause():
    assert [name for name in Fingerprint.model_fields if cause_of([name]) == "unknown"] == ["extra"]
