"""A driver verdict as Markdown, and as a short message."""

from collections.abc import Sequence

from gpubench_ops.records.verdict import OUTCOMES, Change, Comparison, Failure, Verdict
from gpubench_ops.reports.markdown import number, table, text

_LINES_IN_A_MESSAGE = 5


def _interval(change: Change) -> str:
    if change.low_pct is None or change.high_pct is None:
        return "unbounded"
    return f"{change.low_pct:+.1f}% to {change.high_pct:+.1f}%"


def _worst_first(changes: Sequence[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: (OUTCOMES.index(change.outcome), -abs(change.change_pct)))


def _changes(changes: Sequence[Change]) -> str:
    rows = [
        (c.model, c.test, c.metric, number(c.old), number(c.new), f"{c.change_pct:+.1f}%")  # noqa: RUF005
        + (f"{_interval(c)} ({100 * c.confidence:.4g}%)", c.pairs, c.outcome)
        for c in _worst_first(changes)
    ]
    return table(["model", "test", "metric", "old", "new", "change", "interval", "pairs", "verdict"], rows)


def _failures(failures: Sequence[Failure]) -> str:
    rows = [
        (f.model, f.test, f.status.value, " ".join(b[:10] for b in f.builds), f.reason or "")
        for f in failures
    ]
    return table(["model", "test", "status", "llama.cpp", "reason"], rows)


def _comparison(comparison: Comparison) -> list[str]:
    parts = [f"## {text(comparison.headline)}", *map(text, comparison.notes)]
    if comparison.changed:
        parts.append(table(["differs", "old", "new"], [(k, *pair) for k, pair in comparison.changed.items()]))
    if comparison.new_failures:
        parts += ["### New failures", _failures(comparison.new_failures)]
    if speed := [change for change in comparison.changes if change.unit != "MiB"]:
        parts += ["### Speed", _changes(speed)]
    if memory := [change for change in comparison.changes if change.unit == "MiB"]:
        parts += ["### Memory", _changes(memory)]
    if comparison.mended_failures:
        parts += ["### Failed before, works now", _failures(comparison.mended_failures)]
    if comparison.no_partner:
        rows = [(day, "; ".join(cases)) for day, cases in sorted(comparison.no_partner.items())]
        parts += ["### Dates with no old partner", table(["date", "cases"], rows)]
    return parts


def _method(verdict: Verdict) -> str:
    if verdict.kind == "pairs":
        return f"Measured on {verdict.made_at:%Y-%m-%d}, in adjacent pairs in random order."
    count = len(verdict.dates)
    span = f"{min(verdict.dates)} to {max(verdict.dates)} ({count} dates)" if count > 1 else verdict.dates[0]
    return f"Backfill of {span}, paired by llama.cpp commit. The intervals allow for night-to-night noise."


def verdict_markdown(verdict: Verdict) -> str:
    parts = ["# Driver verdict", _method(verdict), *map(text, verdict.notes)]
    return "\n\n".join(parts + [part for c in verdict.comparisons for part in _comparison(c)]) + "\n"


def verdict_message(verdict: Verdict) -> str:
    """Plain text: each comparison's tally, and its largest findings."""
    lines = [_method(verdict)]
    for comparison in verdict.comparisons:
        findings = [f"{f.model} {f.test}: now {f.status.value}" for f in comparison.new_failures]
        findings += [
            f"{c.model} {c.test} {c.metric}: {c.change_pct:+.1f}% ({_interval(c)}), {c.outcome}"
            for c in _worst_first(comparison.changes)
            if c.outcome in ("worse", "better")
        ]
        if len(findings) > _LINES_IN_A_MESSAGE:
            findings[_LINES_IN_A_MESSAGE:] = [f"and {len(findings) - _LINES_IN_A_MESSAGE} more"]
        if comparison.no_partner:
            findings.append(f"dates with no old partner: {len(comparison.no_partner)}")
        lines += [comparison.headline, *(f"- {finding}" for finding in (*findings, *comparison.notes))]
    return "\n".join([*lines, *verdict.notes[:_LINES_IN_A_MESSAGE]])
