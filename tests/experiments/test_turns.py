"""`compare --measure` in turns. The fake llama.cpp's speeds are made up."""

import json

import pytest

from gpubench_ops.analysis.agreement import are_noisy
from gpubench_ops.records import Purpose, Status
from gpubench_ops.runner import turns
from tests import fake_llama
from tests.cli.commands.test_compare_command import compare, programs  # noqa: F401
from tests.fake_machine import stored_results

WORDS = ("--suite", "gdn", "--prompts", "8", "--generations", "4", "--test", "pp8", "--test", "tg4")


@pytest.fixture(autouse=True)
def processes_count_as_noisy(monkeypatch):
    monkeypatch.setattr("gpubench_ops.experiments.next_pair.are_noisy", any)


@pytest.fixture
def answer(tmp_path, compare):  # noqa: F811
    def run(*words, code=0, **new):
        sides = [
            programs(tmp_path / name, sleep_s=0.1, calls=tmp_path / f"{name}.calls", **behaviour)
            for name, behaviour in (("old", {}), ("new", new))
        ]
        document = compare(*sides, *WORDS, "--flag", "threads=1", "--json", *words, code=code)
        rows = {row["test"][:2]: (row["outcome"], row["method"]) for row in document["series"]}
        return rows, " ".join(document["notes"])

    return run


def test_a_loss_in_generation_is_proven_in_turns_and_stored_apart(answer, tmp_path):
    rows, notes = answer(tg=48.5, code=1)
    assert (rows, notes) == ({"tg": ("worse", "turns"), "pp": ("same", "turns")}, "")
    started = [call[0] for call in fake_llama.calls(tmp_path / "new.calls")]
    assert (
        started == ["llama-bench"] * 2 + ["llama-server"] * 2
    )  # a warm-up, and a fresh server for each pair
    served = [result for result in stored_results() if result.runs[0].label.startswith("server")]
    assert {(m.metric, m.watched) for one in served for m in one.measurements} == {
        ("tokens_per_s_in_turns", False)
    }
    assert {one.job.purpose for one in served} == {Purpose.MANUAL} and len(served) == 4


@pytest.mark.parametrize(("noise", "takes_turns"), [(0, False), (0.5, True)])
def test_only_processes_that_vary_make_way_for_turns(monkeypatch, tmp_path, compare, noise, takes_turns):  # noqa: F811
    monkeypatch.setattr("gpubench_ops.experiments.next_pair.are_noisy", are_noisy)
    old, new = (
        programs(tmp_path / "old", sleep_s=0.1),
        programs(tmp_path / "new", sleep_s=0.1, noise=noise, calls=tmp_path / "calls"),
    )
    compare(old, new, *WORDS, "--max-pairs", "4", "--tolerance", "99", code=(0, 3))
    assert ("llama-server" in (tmp_path / "calls").read_text()) == takes_turns


def test_a_loss_that_only_the_server_has_is_not_laid_to_llama_bench(answer):
    rows, notes = answer(served_tg=40)
    assert rows["tg"] == ("same", "processes") and "the two methods disagree): tg4" in notes


def test_a_loss_that_the_server_lacks_is_not_hidden(answer):
    assert answer(tg=45, served_tg=50, code=1)[0]["tg"] == ("worse", "processes")


@pytest.mark.parametrize(("fault", "when"), [("crash", "server"), ("refuse", "request")])
def test_a_server_that_fails_leaves_it_to_processes_and_is_named(answer, fault, when):
    rows, notes = answer(fault=fault, fault_when=when)
    assert set(rows.values()) == {("same", "processes")} and "on the new side" in notes
    served = {
        one.job.position.side: one for one in stored_results() if one.runs[0].label.startswith("server")
    }
    assert served["old"].status is Status.OK and served["new"].status.is_failure
    assert all(one.value is None for side in served.values() for one in side.measurements)


def test_sides_that_do_not_fit_together_are_never_started_together(answer, monkeypatch, tmp_path):
    monkeypatch.setattr("gpubench_ops.experiments.turns.host_room_mib", lambda: 5)
    rows, notes = answer()
    assert rows["tg"] == ("same", "processes") and "do not fit" in notes
    assert "llama-server" not in (tmp_path / "old.calls").read_text()


def test_generation_at_a_depth_takes_turns_and_a_prompt_there_does_not(compare, tmp_path):  # noqa: F811
    sides = [programs(tmp_path / name, sleep_s=0.1) for name in ("old", "new")]
    words = (*WORDS[:6], "--depths", "64", "--flag", "threads=1", "--test", "*@ d64", "--json")
    rows = compare(*sides, *words)["series"]
    assert {row["test"][:2]: row["method"] for row in rows} == {"pp": "processes", "tg": "turns"}


def test_an_interruption_ends_both_servers_and_keeps_both_results(compare, tmp_path, monkeypatch):  # noqa: F811
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(turns, "wants_more_turns", interrupt)
    sides = [programs(tmp_path / name, sleep_s=0.1) for name in ("old", "new")]
    compare(*sides, *WORDS, code=130)
    assert [one.status for one in stored_results()].count(Status.CANCELLED) == 2


def test_a_pooled_row_reaches_the_answer_and_the_bundle(compare, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("gpubench_ops.experiments.deciding.says_more", lambda *_: True)
    sides = [programs(tmp_path / name, sleep_s=0.1, tg=tg) for name, tg in (("old", 50), ("new", 48.5))]
    words = ("--suite", "gdn", "--generations", "4,8", "--flag", "threads=1")
    said = compare(*sides, *words, "--bundle", "sent.json", code=1)
    assert "all generation tokens" in said and "pools these tests: tg4" in said
    rows = json.loads((tmp_path / "sent.json").read_text())["rows"]
    assert [round(row["change_pct"]) for row in rows if row["test"] == "all generation"] == [-3]
