"""Finds what a job's output is held to, and decides which outputs are kept as references."""

from dataclasses import replace

from gpubench_ops.records import Fingerprint, Job, Purpose, content_id
from gpubench_ops.records.good_output import GoodOutput
from gpubench_ops.suites.output.judging import Judgement
from gpubench_ops.suites.output.references import Reference, References

_OF_TODAY = (Purpose.NIGHTLY, Purpose.MANUAL)  # the others run older builds


class Standard:
    """One of: a `reference`; the good output whose reference is `lost`; neither, if there has been none."""

    def __init__(self, job: Job, fingerprint: Fingerprint, text: str, *sizes: int) -> None:
        self._job, self._build, self.text = job, fingerprint.build, content_id(text)
        self._files = References(fingerprint.model_hash, text, *sizes)
        names = job.references or (job.case,)
        # An experiment's two sides, and a backfill's commits, are no part of the case's own line of references.
        self._is_apart = job.case not in names or job.purpose is Purpose.BACKFILL
        self.good = good = None if self._is_apart else job.good_output
        # A manual run may try somebody's branch, so the nights are not held to its first output.
        self._manual_name = content_id(job.case, Purpose.MANUAL)
        own_name = self._manual_name if job.purpose is Purpose.MANUAL else job.case
        self._first_name = names[0] if self._is_apart else own_name
        is_alike = good and good.model_hash == fingerprint.model_hash and good.text in (None, self.text)
        sought = [*names, good.case if good and is_alike else self._first_name]
        found = ((name, self._files.read(name)) for name in dict.fromkeys(sought))
        self._name: str | None
        self.reference: Reference | None
        self._name, self.reference = next(
            ((name, one) for name, one in found if one and _is_current(one, good, bool(is_alike))),
            (None, None),
        )
        self.lost = good if is_alike and not self.reference else None
        known = self.reference or self.lost
        self.is_disputed = bool(good and good.disputed and not known)
        self.frame = known.frame if known else None
        line = self.reference or good
        self.origin, self.acceptances = (line.origin, line.acceptances) if line else (job.id, 0)
        self.is_accepted = bool(known and known.acceptances)

    @property
    def may_begin(self) -> bool:
        """Whether this output becomes the first reference, if it passes."""
        job = self._job
        if self.reference or self.lost or job.purpose is Purpose.BACKFILL:
            return False
        if self._is_apart:  # else a new side would be the measure of an old one that had failed to run
            return not (job.position and job.position.side == "new")
        return job.purpose in (*_OF_TODAY, Purpose.CONTROL)

    @property
    def may_move(self) -> bool:
        return self._job.purpose in _OF_TODAY and not self._is_apart

    def keep(self, judgement: Judgement, frame: str) -> None:
        """Leaves the reference that now holds under the case's name. Only a person can have made it another."""
        job = self._job
        own = replace(judgement.own, frame=frame, origin=self.origin, acceptances=self.acceptances)
        if not judgement.passed:
            if job.purpose is Purpose.NIGHTLY:  # nothing asks for this name until somebody accepts the alert
                self._files.write(job.id, replace(own, acceptances=own.acceptances + 1), standing=False)
            return
        at_build = job.reference_at(self._build)
        if job.purpose in (Purpose.NIGHTLY, Purpose.BACKFILL) and not self._files.read(at_build):
            self._files.write(at_build, own, standing=False)
        if self.may_begin:
            self._files.write(self._first_name, own, standing=not self._is_apart)
        elif self.lost:
            self._files.write(job.case, own, standing=True)
        elif self.reference and self.may_move:
            name = self._manual_name if self._name == self._manual_name else job.case
            if frame != self.reference.frame:
                self._files.write(name, own, standing=True)
            elif name != self._name and job.purpose is Purpose.NIGHTLY:
                self._files.write(name, self.reference, standing=True)


def _is_current(reference: Reference, good: GoodOutput | None, is_alike: bool) -> bool:
    """One that was recorded with no warehouse to ask is not, nor is a backup's that a person has since replaced."""
    if good is None:
        return True
    return reference.origin == good.origin and not (is_alike and reference.acceptances < good.acceptances)
