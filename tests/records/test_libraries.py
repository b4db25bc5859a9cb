import pytest

from gpubench_ops.records.libraries import library_changes


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("liba.so=1", "liba.so=1", "no library changed"),
        (
            "liba.so.1=1 libb.so=1",
            "liba.so.2=2 libb.so=2",
            "liba.so.1 replaced by liba.so.2; libb.so changed",
        ),
        (
            "liba.so=1 libb.so=1",
            "libb.so=missing libc.so=1",
            "libb.so missing; liba.so no longer loaded; libc.so added",
        ),
        ("liba.so.1=1", "liba.so.2=missing", "liba.so.2 missing; liba.so.1 replaced by liba.so.2"),
        ("libb.so=unreadable", "liba.so=1 libb.so=1", "libb.so restored"),
        ("a=1 b=1 c=1 d=1 e=1", "a=2 b=2 c=2 d=2 e=2", "a, b, c and 2 more changed"),
    ],
)
def test_changes_are_told_briefly_and_a_missing_library_first(old, new, words):
    assert library_changes(old, new) == words
