"""A host with far more cases than a night holds: 30 models of 6 families in 6 environments, and two suites."""

import json
from collections import Counter
from itertools import count

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.doctor.coverage import check_coverage
from gpubench_ops.night.cases import Candidate
from gpubench_ops.night.rotation import BookedTime, rotate
from gpubench_ops.records import Environment
from gpubench_ops.warehouse.cases import CasePast
from tests import made
from tests.fake_machine import HOST

BUDGET_S = 6 * 3600
ENVIRONMENTS = [
    Environment(name=f"{backend}{n}", backend=backend) for backend in ("hip", "vulkan") for n in "123"
]


def fleet(pinned=()):
    """The first name belongs to the largest model."""
    return [
        Candidate(
            made.job(
                model=f"m{n:02}",
                environment=environment,
                suite=suite,
                expected_s=(31 - n) * pace,
                pinned=suite == "gdn" and f"m{n:02}" in pinned,
            ),
            family=f"f{n % 6}",
            size_mib=(31 - n) * 1024,
        )
        for n in range(30)
        for suite, pace in (("load_time", 20), ("gdn", 80))
        for environment in ENVIRONMENTS
    ]


def nights_of(candidates, budget_s=BUDGET_S):
    pasts = {}
    for night in map(made.night, count()):
        rotation = rotate(candidates, pasts, night, budget_s)
        pasts |= {job.case: CasePast(night) for job in rotation.tonight}
        yield rotation, len(pasts)


def family(job):
    return int(job.model.name[1:]) % 6


def test_every_night_is_broad_and_a_full_turn_takes_as_long_as_was_said():
    candidates, every_night, said = fleet(), None, None
    for number, (rotation, seen) in enumerate(nights_of(candidates), 1):
        speeds = [job for job in rotation.tonight if job.suite == "gdn"]
        assert len({(family(job), job.environment.backend) for job in speeds}) == 12
        assert len({(job.suite, job.environment.name) for job in rotation.tonight}) == 12
        assert BookedTime.of(rotation.tonight).seconds <= BUDGET_S and not rotation.turn.uncovered
        cases = {job.case for job in rotation.tonight}
        every_night, said = cases & (every_night or cases), said or rotation.turn.nights
        if seen == len(candidates) or number > 2 * said:
            break
    assert seen == len(candidates) and number == pytest.approx(said, abs=1) and said > 10
    assert len(every_night) >= 16  # so each of these has last night to be held to


def test_depth_goes_to_many_models_and_not_to_the_first_by_name():
    rotation, _ = next(nights_of(fleet(), 4 * BUDGET_S))
    assert len({job.model.name for job in rotation.tonight}) == 30
    assert Counter(job.model.name for job in rotation.tonight)["m00"] <= 3  # of its 12


def test_pins_are_suggested_once_and_count_as_breadth():
    pins = next(nights_of(fleet()))[0].turn.pins
    assert pins == {"gdn": ("m29", "m28", "m27")}
    rotation, _ = next(nights_of(fleet(pins["gdn"])))
    assert not rotation.turn.pins
    unpinned = [job for job in rotation.tonight if not job.pinned]
    assert [job.model.name for job in unpinned[:3]] == ["m26", "m25", "m24"]


def test_what_breadth_has_no_time_for_is_named():
    rotation, _ = next(nights_of(fleet(), 1000))
    assert "model family f1" in rotation.turn.uncovered and "model family f5" not in rotation.turn.uncovered


def test_a_long_case_is_not_cut_short_for_further_breadth():
    long = Candidate(
        made.job(model="a", environment=ENVIRONMENTS[0], expected_s=0.8 * BUDGET_S), 1, "f0", 2**20
    )
    rotation, _ = next(nights_of([long, *fleet()]))
    assert long.job in rotation.tonight and not rotation.too_long and not rotation.turn.uncovered


def test_pins_that_fill_the_night_leave_no_full_turn():
    rotation, _ = next(nights_of(fleet(["m00", "m01"])))
    assert rotation.turn.nights is None and "leave no time" in rotation.turn.in_words[0]


def test_plan_is_short_and_doctor_warns(machine, capsys):
    machine.add_models(*(f"model{n:02}" for n in range(29)))
    for n in range(5):
        machine.add_environment(f"box{n}")
    config = machine.write_config(host={"window_hours": 0.1})
    assert main(["plan", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert len({job["environment"] for job in document["jobs"]}) == 6
    assert len(document["jobs"]) + len(document["deferred"]) == 180
    main(["plan"])
    text = capsys.readouterr().out
    assert len(text.splitlines()) < 30 and f"{len(document['deferred'])} cases" in text
    assert f"about {document['turn_nights']} nights" in text
    main(["plan", "--all"])
    assert len(capsys.readouterr().out.splitlines()) > 180
    check = check_coverage(config, HOST, 180)
    assert check.state == "warning" and f"about {document['turn_nights']} nights" in check.finding
    assert check_coverage(machine.write_config(), HOST, 180).state == "ok"
