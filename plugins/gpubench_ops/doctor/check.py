"""One finding. A problem would fail a job; a warning would cost a figure or time."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    subject: str
    state: Literal["ok", "warning", "problem"]
    finding: str
    fix: str | None = None


def fine(subject: str, finding: str) -> Check:
    return Check(subject, "ok", finding)


def warning(subject: str, finding: str, fix: str) -> Check:
    return Check(subject, "warning", " ".join(finding.split()), fix)


def problem(subject: str, finding: str, fix: str) -> Check:
    return Check(subject, "problem", " ".join(finding.split()), fix)
