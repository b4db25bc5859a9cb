"""The output checks, on a fake llama-perplexity whose logits can be spoilt, and on real builds."""

import struct
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from gpubench_ops.errors import InputError
from gpubench_ops.quality import gate
from gpubench_ops.records import Purpose, Status
from gpubench_ops.records.job import PairPosition
from gpubench_ops.runner.measuring import measure
from gpubench_ops.suites.output import references
from gpubench_ops.suites.output.judging import against_guessing, judge_output, limit_for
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
def test_a_fault_is_told_every_night_until_it_is_fixed(check, wrong, expected):
    check()
    for _ in range(2):
        result = check(wrong=wrong)
        assert (result.status, statuses(result)) == (WRONG, expected)
    assert "KL divergence" in result.detail
    assert statuses(check()) == [OK] * 3


def test_a_decode_fault_needs_no_history_and_never_becomes_the_reference(check):
    assert divergences(check(wrong="decode"))["decode-vs-batch"].status is WRONG
    assert statuses(check()) == [OK] * 3


def test_a_first_output_that_is_far_worse_than_guessing_never_becomes_the_reference(check):
    for _ in range(2):
        result = check(wrong="all")
        assert (statuses(result), result.facts["reference"]) == ([WRONG, WRONG, OK], None)
    assert "far worse than guessing" in result.detail
    assert check().facts["reference"] == "itself, as the first"


def logits_of(path, tokens, scores):
    """A file as llama-perplexity writes it, from each scored token's logits."""
    clipped = np.maximum(scores, scores.max(axis=1, keepdims=True) - 16)
    low, scale = clipped.min(axis=1), np.ptp(clipped, axis=1) / 65535
    offset = low - logsumexp(scores, axis=1)
    codes = np.rint((clipped - low[:, None]) / scale[:, None]).astype("<u2")
    rows = (
        struct.pack("<2f", *pair) + row.tobytes() for *pair, row in zip(scale, offset, codes, strict=True)
    )
    head = struct.pack(f"<8s3i{len(tokens)}i", b"_logits_", len(tokens), scores.shape[1], 1, *tokens)
    path.write_bytes(head + b"".join(rows))
    return Logits(path)


@pytest.fixture
def passes(tmp_path):
    """Of a made-up text whose words follow Zipf's law."""
    random, words = np.random.default_rng(0), 2000
    shares = 1 / np.arange(1, words + 1)
    tokens = random.choice(words, 512, p=shares / shares.sum())
    noise, truth = random.normal(size=(255, words)), np.eye(words)[tokens[257:]]
    sometimes = np.where(np.arange(255)[:, None] % 6 == 0, truth, np.roll(truth, 1000, axis=1))
    scores = {
        "sound": 7 * truth + noise,
        "too sure": 30 * sometimes + noise,
        "too sure, flattened": 8 * sometimes + noise,
        "flat": 0.7 * truth + 0.1 * noise,
        "noise": 3 * noise,
        "one word": 30 * np.eye(words)[0] + noise,
    }
    return lambda name: logits_of(tmp_path / name, tokens, scores[name])


@pytest.mark.parametrize(
    ("name", "fails"),
    [("sound", False), ("too sure", False), ("flat", True), ("noise", True), ("one word", True)],
)
def test_only_what_reads_nothing_of_the_text_is_worse_than_guessing(passes, name, fails):
    logits = passes(name)
    assert (logits.perplexity > 1000) is (name != "sound")
    assert bool(against_guessing(logits, logits, is_trained=True)) is fails


def test_a_fault_that_lowers_the_perplexity_is_still_a_fault(passes):
    sure, flattened = passes("too sure"), passes("too sure, flattened")
    assert flattened.perplexity < sure.perplexity / 10
    reference = judge_output(sure, sure, None, "old").own
    assert judge_output(flattened, flattened, reference, "new").checks["batch"].fault


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda program: program.unlink(), "no llama-perplexity"),
        (lambda program: program.chmod(0o644), "llama-perplexity"),
        (lambda program: program.write_text("#!/bin/sh\nexec ./no-such-program\n"), "llama-perplexity"),
        (lambda program: program.write_text("#!/bin/sh\nexit 0\n"), "llama-perplexity"),
        (lambda program: program.write_bytes(b"\x7fELF cut short"), "llama-perplexity"),
    ],
)
def test_a_llama_perplexity_that_cannot_run_is_a_failure_and_no_wrong_output(
    tmp_path, gdn_model, home, spoil, said
):
    programs = fake_llama.install(tmp_path / "bin", devices="")
    spoil(programs / "llama-perplexity")
    result = run_suite("output", programs, gdn_model, tmp_path / "out")
    assert result.status.is_failure and said in result.detail
    assert WRONG not in {result.status, *(m.status for m in result.measurements)}
    assert all(m.is_failure for m in result.measurements) and not list(home.rglob("*.npz"))


def test_a_new_side_is_not_the_measure_of_an_old_one_that_did_not_run(tmp_path, gdn_model, home):
    job = job_for("output", fake_llama.install(tmp_path / "bin", devices=""), gdn_model)
    position = PairPosition(experiment="one", pair=0, side="new")
    result = measure(
        job.replace(purpose=Purpose.MANUAL, references=["one"], position=position), tmp_path / "out"
    )
    assert (divergences(result)["batch"].value, result.facts["reference"]) == (None, None)
    assert not list(home.rglob("*.npz"))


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


def test_the_references_stay_within_their_limit_and_a_damaged_one_is_none(check, home, monkeypatch):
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
    assert result.facts["frame"].endswith("<|im_start|>assistant\n")


def test_random_weights_are_not_expected_to_beat_guessing(llama_builds, gdn_model, tmp_path):
    result = run_suite("output", llama_builds["9222"], gdn_model, tmp_path / "out", context=64, ubatch=32)
    assert statuses(result) == [OK] * 3
