"""What the lab's tests share."""

import pytest

from tests.lab import rules


def broken(lab):
    return {breach.rule for breach in lab.oracle.breaches.values()}


def assert_rules_kept(lab, which=rules.RULES):
    if found := broken(lab) & set(which):
        pytest.fail("\n".join([f"broken: {sorted(found)}", *lab.world.transcript]), pytrace=False)
