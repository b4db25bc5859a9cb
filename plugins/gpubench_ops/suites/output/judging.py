"""Decides whether a build's two passes are wrong: against each other, and against the reference."""

from dataclasses import dataclass

from gpubench_ops.suites.output.logits import Digest, Divergence, Logits
from gpubench_ops.suites.output.references import Reference

BATCH, DECODE, BOTH = "batch", "decode", "decode-vs-batch"

# Another kernel gives about 0.003, another backend up to 0.03, and the faults that were tried over 1.
HARMLESS_KL, FAULTY_KL = 0.1, 1.0
_OTHER_BACKEND_KL = 0.03
_FLOORS = 10  # the limit, in multiples of the floor
# An output that differs, and predicts the text this much better, has mended its reference. Over 255 tokens, a
# divergence just past the limit moves perplexity by about 3% by chance.
_MENDS = 1.25


@dataclass(frozen=True)
class Check:
    """One test's outcome. With neither field, there was nothing to compare with."""

    divergence: Divergence | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Judgement:
    checks: dict[str, Check]
    own: Reference  # this output, should it become the reference
    mends: bool = False

    @property
    def passed(self) -> bool:
        return not any(check.fault for check in self.checks.values())


def limit_for(floor: float | None) -> float:
    """Returns the largest harmless divergence. Until a model has shown its floor, only a gross one counts."""
    return FAULTY_KL if floor is None else min(max(HARMLESS_KL, _FLOORS * floor), FAULTY_KL)


def judge_output(
    batch: Logits, decode: Logits, reference: Reference | None, label: str, limit: float | None = None
) -> Judgement:
    """Both passes must be finite. `limit` takes the place of the one that follows from the floor."""
    digest = batch.digest()
    itself = _check(
        decode, digest, "its own batched pass", limit or limit_for(reference.floor if reference else None)
    )
    own = Reference(label, itself.divergence.kl if itself.divergence else 0, digest, decode.digest())
    if reference is None:
        return Judgement({BATCH: Check(), DECODE: Check(), BOTH: itself}, own)
    # The reference may be another backend's, which rounds less. But a fault must not excuse itself by its own floor.
    limit = limit or limit_for(max(reference.floor, 0 if itself.fault else min(own.floor, _OTHER_BACKEND_KL)))
    batched = _check(batch, reference.batch, reference.label, limit)
    checks = {BATCH: batched, DECODE: _check(decode, reference.decode, reference.label, limit), BOTH: itself}
    is_better = digest.perplexity * _MENDS < reference.batch.perplexity
    if batched.fault and batched.divergence and is_better and not itself.fault:
        return Judgement({test: Check(check.divergence) for test, check in checks.items()}, own, mends=True)
    return Judgement(checks, own)


def _check(logits: Logits, reference: Digest, whose: str, limit: float) -> Check:
    found = logits.divergence_from(reference)
    if found is None:
        return Check(fault=f"it splits the text into other tokens than {whose} did")
    fault = (
        f"KL divergence {found.kl:.3g} from {whose}, over the limit of {limit:.2g}; the same top token"
        f" {found.same_top_pct:.0f}% of the time;"
        f" perplexity {logits.perplexity:,.1f} against {reference.perplexity:,.1f}"
    )
    return Check(found, fault if found.kl > limit else None)
