"""The output checks, on a fake llama-perplexity whose logits can be spoilt, and on real builds."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.quality import gate
from gpubench_ops.records import Status
from gpubench_ops.suites.output import references
from gpubench_ops.suites.output.judging import judge_output, limit_for
from gpubench_ops.suites.output.logits import Divergence, IncompleteLogits, Logits
from tests import fake_llama
from tests.llama_jobs import job_for, run_suite

OK, WRONG = Status.OK, Status.WRONG_OUTPUT


@pytest.fixture
def check(tmp_path, gdn_model):
    programs = fake_llama.install(tmp_path / "bin", devices="")

    def run(settings=None, **behaviour):
        fake_llama.install(programs, devices="", **behaviour)
        return run_suite("output", programs, gdn_model, tmp_path / "out", **settings or {})

    return run


def divergences(result):
    return {m.test: m for m in result.measurements if m.metric == "kl_divergence"}


def statuses(result):
    return [divergences(result)[test].status for test in ("batch", "decode", "decode-vs-batch")]


def test_another_kernels_rounding_is_harmless(check):
    check()
    result = check(rounding=0.2)
    assert statuses(result) == [OK] * 3
    assert all(0 < one.value < 0.01 for one in divergences(result).values())
    assert gate.quarantine([result]) == {}


@pytest.mark.parametrize(("wrong", "expected"), [("all", [WRONG, WRONG, OK]), ("decode", [OK, WRONG, WRONG])])
def test_a_fault_is_told_every_night_until_it_is_mended(check, wrong, expected):
    check()
    for _ in range(2):
        result = check(wrong=wrong)
        assert (result.status, statuses(result)) == (WRONG, expected)
    assert "KL divergence" in result.detail
    assert statuses(check()) == [OK] * 3


def test_a_decode_fault_needs_no_history_and_never_becomes_the_reference(check):
    assert divergences(check(wrong="decode"))["decode-vs-batch"].status is WRONG
    assert statuses(check()) == [OK] * 3


def test_a_right_build_mends_a_reference_that_was_wrong_from_the_start(check):
    check(wrong="all")
    assert check().facts["mended_reference"]
    assert check(wrong="all").status is WRONG


@pytest.mark.parametrize(
    ("behaviour", "status", "said"),
    [
        ({"wrong": "nan"}, WRONG, "NaN or infinite"),
        ({"fault": "cut_log"}, Status.NO_RESULT, "bytes of logits"),
        ({"fault": "crash", "fault_when": "decode"}, Status.CRASHED, ""),
    ],
)
def test_what_gives_no_whole_logits_is_never_a_pass(check, behaviour, status, said):
    result = check(**behaviour)
    assert result.status is status
    assert said in result.detail
    assert all(m.value is None for m in result.measurements)


def test_the_references_stay_within_their_limit_and_a_damaged_one_is_recorded_again(check, home, monkeypatch):
    check()
    for path in (home / "references").rglob("*.npz"):
        size = path.stat().st_size
        path.write_bytes(path.read_bytes()[:100])
    assert check().facts["reference"] == "itself, as the first"
    monkeypatch.setattr(references, "LIMIT_BYTES", 2.5 * size)
    for ubatch in (32, 64, 128):
        check({"ubatch": ubatch})
    assert len(list((home / "references").rglob("*.npz"))) == 2


def test_a_text_must_span_two_ubatches_and_exist(tmp_path, gdn_model):
    with pytest.raises(ValueError, match="must be above `ubatch`"):
        job_for("output", tmp_path, gdn_model, context=256)
    with pytest.raises(InputError, match=r"absent\.txt"):
        job_for("output", tmp_path, gdn_model, text=tmp_path / "absent.txt")


@pytest.mark.parametrize(("own_floor", "from_reference", "passes"), [(0.02, 0.15, True), (0.09, 0.8, False)])
def test_a_fault_does_not_excuse_itself_by_its_own_floor(own_floor, from_reference, passes):
    good, own = (
        SimpleNamespace(perplexity=13, kl=from_reference),
        SimpleNamespace(perplexity=14, kl=own_floor),
    )
    logits = SimpleNamespace(
        digest=lambda: own, perplexity=14, divergence_from=lambda d: Divergence(d.kl, 90)
    )
    assert (
        judge_output(logits, logits, references.Reference("old", 0.001, good, good), "new").passed is passes
    )


@given(st.floats(0, 100))
def test_the_limit_lies_between_harmless_changes_and_real_faults(floor):
    assert 0.1 <= limit_for(floor) <= 1


@given(content=st.binary(max_size=200), start=st.sampled_from([b"", b"_logits_"]))
def test_any_other_file_is_incomplete(tmp_path_factory, content, start):
    path = tmp_path_factory.getbasetemp() / "logits"
    path.write_bytes(start + content)
    with pytest.raises(IncompleteLogits):
        Logits(path)


def test_real_builds_agree_on_a_trained_model(llama_builds, trained_model, tmp_path):
    programs = tmp_path / "bin"
    for build in ("9222", "current"):
        programs.unlink(missing_ok=True)
        programs.symlink_to(llama_builds[build])
        result = run_suite("output", programs, trained_model, tmp_path / "out", context=64, ubatch=32)
        assert statuses(result) == [OK] * 3
    assert result.facts["reference"].startswith("build 3c585b3")
    perplexities = [m.value for m in result.measurements if m.metric == "perplexity"]
    assert np.allclose(*perplexities, rtol=0.1)
    assert 5 < perplexities[0] < 200
