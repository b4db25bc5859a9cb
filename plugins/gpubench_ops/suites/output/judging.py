"""Decides whether a build's two passes are wrong: against each other, against the reference, and against guessing."""

import math
from dataclasses import dataclass

from gpubench_ops.records import Status
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.good_output import GoodOutput
from gpubench_ops.suites.output.logits import Digest, Divergence, Logits
from gpubench_ops.suites.output.references import Reference

BATCH, DECODE, BOTH = "batch", "decode", "decode-vs-batch"

# Another kernel gives about 0.003, another backend up to 0.03, and the faults that were tried over 1.
HARMLESS_KL, FAULTY_KL = 0.1, 1.0
_OTHER_BACKEND_KL = 0.03
_FLOORS = 10  # the limit, in multiples of the floor
# As logarithms of a ratio of perplexities. Over 255 tokens the same kernels repeat within 0.1%, a driver's rounding
# moves it by 0.5%, and a divergence just past the limit by about 10%.
_SAME_KERNELS, _SAME_BUILD, _FAR = 0.002, 0.02, math.log(1.5)
_FAR_WORSE = (
    3  # times the perplexity of guessing. A good model has an eighth of it, and a broken kernel 20 times
)
_BY_LUCK = 2  # times as often right as guessing. A good model is 15 times, and a broken kernel less than once
_ACCEPT = "accept the alert to make this output the reference"


@dataclass(frozen=True)
class OutputCheck:
    """One test's outcome. With no divergence and no fault, there was nothing to compare with."""

    divergence: Divergence | None = None
    fault: str | None = None
    status: Status = Status.WRONG_OUTPUT  # of a fault


AS_ITSELF = OutputCheck(Divergence(0, 100))


@dataclass(frozen=True)
class Judgement:
    checks: dict[str, OutputCheck]
    own: Reference  # this output, should it become the reference

    @property
    def passed(self) -> bool:
        return not any(check.fault for check in self.checks.values())

    def unless_failed(self, checks: dict[str, OutputCheck]) -> "Judgement":
        """Returns it with these checks in the place of those that have found no fault."""
        passing = {test: check for test, check in checks.items() if not self.checks[test].fault}
        return Judgement(self.checks | passing, self.own)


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
        return Judgement({BATCH: OutputCheck(), DECODE: OutputCheck(), BOTH: itself}, own)
    # The reference may be another backend's, which rounds less. But a fault must not excuse itself by its own floor.
    limit = limit or limit_for(max(reference.floor, 0 if itself.fault else min(own.floor, _OTHER_BACKEND_KL)))
    checks = {
        BATCH: _check(batch, reference.batch, reference.label, limit),
        DECODE: _check(decode, reference.decode, reference.label, limit),
    }
    return Judgement(checks | {BOTH: itself}, own)


def _check(logits: Logits, reference: Digest, whose: str, limit: float) -> OutputCheck:
    found = logits.divergence_from(reference)
    if found is None:
        return OutputCheck(fault=f"it splits the text into other tokens than {whose} did")
    fault = (
        f"KL divergence {found.kl:.3g} from {whose}, over the limit of {limit:.2g}; the same top token"
        f" {found.same_top_pct:.0f}% of the time;"
        f" perplexity {logits.perplexity:,.1f} against {reference.perplexity:,.1f}"
    )
    return OutputCheck(found, fault if found.kl > limit else None)


def against_guessing(batch: Logits, decode: Logits, *, is_trained: bool) -> dict[str, OutputCheck]:
    """Returns a fault for each pass that is far worse than guessing each token by how common it is in the text.

    Perplexity alone would not do: a sound model that is too sure of itself has a high one, yet is often right.
    """
    faults = {}
    for test, logits in ((BATCH, batch), (DECODE, decode)):
        skill = logits.skill()
        guessed = skill.guessed_perplexity if is_trained else logits.vocabulary
        if logits.perplexity > _FAR_WORSE * guessed and skill.right < _BY_LUCK * skill.guessed_right:
            faults[test] = OutputCheck(
                fault=f"far worse than guessing: perplexity {logits.perplexity:,.1f} against {guessed:,.1f},"
                f" and the right token {skill.right:.1%} of the time against {skill.guessed_right:.1%}"
            )
    return faults


def against_lost(own: Reference, build: str | None, good: GoodOutput) -> dict[str, OutputCheck]:
    """Holds an output to the perplexities that the warehouse has kept. Only giving the same again shows it good."""
    ours = own.batch.perplexity, own.decode.perplexity
    for name, theirs in good.perplexities:
        tolerance = _SAME_BUILD if build and same_commit(name, build) else _SAME_KERNELS
        if all(abs(math.log(a / b)) <= tolerance for a, b in zip(ours, theirs, strict=True)):
            return {BATCH: AS_ITSELF, DECODE: AS_ITSELF}
    checks = {}
    for test, now, then in zip((BATCH, DECODE), ours, good.perplexities[0][1], strict=True):
        found = f"perplexity {now:,.2f} against {then:,.2f} of {good.label}, whose reference is lost"
        cure = f"restore a backup, run that build again, or {_ACCEPT}"
        checks[test] = (
            OutputCheck(fault=found)
            if abs(math.log(now / then)) > _FAR
            else OutputCheck(fault=f"it cannot be checked: {found}; {cure}", status=Status.NO_RESULT)
        )
    return checks


def while_disputed() -> dict[str, OutputCheck]:
    """Another model file or text needs a new reference, which a build under suspicion must not give."""
    fault = f"it cannot be checked: the model file or the text changed while the output was wrong; {_ACCEPT}"
    return dict.fromkeys((BATCH, DECODE), OutputCheck(fault=fault, status=Status.NO_RESULT))
