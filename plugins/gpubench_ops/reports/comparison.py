"""Comparisons and driver verdicts as Markdown, and as a short message."""

from collections.abc import Sequence

from gpubench_ops.records.change import Basis, Change, Comparison, Part, SeriesChange, worst_first
from gpubench_ops.records.commits import short
from gpubench_ops.records.verdict import DriverComparison, DriverVerdict, Failure
from gpubench_ops.reports.markdown import number, table, text
from gpubench_ops.runner.registry import all_metrics

_LINES_IN_A_MESSAGE = 5
_REASONS_SHOWN = 8


def _span(names: Sequence[object]) -> str:
    return " to ".join(dict.fromkeys(map(str, [*names[:1], *names[-1:]])))


def rests_on(change: Change) -> str:
    """Says which dates and builds a change comes from, and how often a side failed."""

    def both(old: str, new: str) -> str:
        return old if old == new else f"{old or 'none'} against {new or 'none'}"

    def builds(side: Basis) -> str:
        return _span([build[:10] for build in side.builds])

    old, new = change.old_basis, change.new_basis
    parts = [
        f"{change.pairs} pair{'s' * (change.pairs != 1)}{' in turns' * (change.method == 'turns')}"
        if change.design != "unpaired"
        else "",
        both(_span(old.nights), _span(new.nights)),
        f"build {both(builds(old), builds(new))}" if old.builds or new.builds else "",
        change.why_no_value
        or (f"{old.failures} old and {new.failures} new runs failed" * bool(old.failures or new.failures)),
    ]
    return "; ".join(filter(None, parts))


def change_size(change: Change) -> str:
    if change.change_pct is None:
        return "-"
    if change.low_pct is None or change.high_pct is None:
        return f"{change.change_pct:+.1f}% (unbounded)"
    assumed = "" if change.assumed_noise_pct is None else f", assuming {change.assumed_noise_pct:.2g}% noise"
    return f"{change.change_pct:+.1f}% ({change.low_pct:+.1f}% to {change.high_pct:+.1f}%{assumed})"


def outcome_in_words(change: Change) -> str:
    said = change.why_no_value or (change.change_pct is not None and change_size(change))
    return f"{change.outcome}, {said}" if said else change.outcome


def _changes(changes: Sequence[SeriesChange]) -> str:
    header = ["where", "model", "test", "metric", "old", "new", "change", "outcome", "rests on"]
    rows = [
        [
            *(" / ".join(filter(None, [c.place, c.environment])), c.model, c.test, c.metric),
            *("-" if value is None else number(value) for value in (c.old, c.new)),
            *(change_size(c), c.outcome, rests_on(c)),
        ]
        for c in worst_first(changes)
    ]
    return table(header, rows)


def gate_markdown(comparison: Comparison) -> str:
    gate = comparison.gate
    if gate.result == "pass":
        ruled = [row for row in comparison.series if row.gate and row.tolerance_pct]
        wider = {
            f"{row.tolerance_pct:.3g}% in {row.metric}": None
            for row in ruled
            if row.tolerance_pct != gate.tolerance_pct
        }
        if not ruled:
            return "**Gate: passed.**"
        said = f"Every row rules out a loss beyond {gate.tolerance_pct:g}%"
        said += f" ({', '.join(wider)})" * bool(wider)
        said += ", if the noise is as assumed" * any(row.assumed_noise_pct is not None for row in ruled)
        return f"**Gate: passed.** {text(said)}."
    lines = [f"- {text(reason)}" for reason in gate.reasons[:_REASONS_SHOWN]]
    if left := len(gate.reasons) - len(lines):
        lines.append(f"- and {left} more, which `--json` lists")
    heading = "**Gate: failed.**" if gate.result == "fail" else "**Gate: cannot tell.**"
    return "\n\n".join(filter(None, [heading, "\n".join(lines), text(" ".join(gate.advice))]))


def _differences(part: Part) -> str:
    rows = [
        (name, *(short(value) if name == "build" else value for value in values))
        for name, values in part.changed.items()
    ]
    return table(["differs", "old", "new"], rows)


def comparison_markdown(comparison: Comparison) -> str:
    heading = (
        f"{comparison.by.capitalize()} {comparison.new} against {comparison.old}, from {comparison.evidence}."
    )
    parts = [
        *map(text, (heading, *comparison.notes)),
        *(_differences(part) for part in comparison.parts if part.changed),
        _changes(comparison.series),
        f"{comparison.tally}.",
    ]
    if comparison.unmatched:
        parts.append(
            f"Not measured on one side: {len(comparison.unmatched)} more series, which `--json` lists."
        )
    return "\n\n".join([*parts, gate_markdown(comparison)])


def _failures(failures: Sequence[Failure]) -> str:
    rows = [
        (f.model, f.test, f.status.value, " ".join(b[:10] for b in f.builds), f.reason or "")
        for f in failures
    ]
    return table(["model", "test", "status", "build", "reason"], rows)


def _comparison(comparison: DriverComparison) -> list[str]:
    parts = [f"## {text(comparison.headline)}", *map(text, comparison.notes)]
    if comparison.changed:
        parts.append(table(["differs", "old", "new"], [(k, *pair) for k, pair in comparison.changed.items()]))
    if comparison.new_failures:
        parts += ["### New failures", _failures(comparison.new_failures)]
    quantities = {name: metric.quantity for name, metric in all_metrics().items()}
    for quantity in ("speed", "memory", "output", "other"):
        if own := [c for c in comparison.changes if quantities.get(c.metric, "other") == quantity]:
            parts += [f"### {quantity.capitalize()}", _changes(own)]
    if comparison.mended_failures:
        parts += ["### Failed before, works now", _failures(comparison.mended_failures)]
    if comparison.no_partner:
        rows = [(day, "; ".join(cases)) for day, cases in sorted(comparison.no_partner.items())]
        parts += ["### Dates with no old partner", table(["date", "cases"], rows)]
    return parts


def _method(verdict: DriverVerdict) -> str:
    if verdict.kind == "pairs":
        return (
            f"Measured on {verdict.made_at:%Y-%m-%d}, in adjacent pairs, with each side first equally often."
        )
    count = len(verdict.dates)
    span = f"{min(verdict.dates)} to {max(verdict.dates)} ({count} dates)" if count > 1 else verdict.dates[0]
    return f"Backfill of {span}, paired by commit. The intervals allow for night-to-night noise."


def verdict_markdown(verdict: DriverVerdict) -> str:
    parts = ["# Driver verdict", _method(verdict), *map(text, verdict.notes)]
    return "\n\n".join(parts + [part for c in verdict.comparisons for part in _comparison(c)]) + "\n"


def verdict_message(verdict: DriverVerdict) -> str:
    """Plain text: each comparison's tally, and its largest findings."""
    lines = [_method(verdict)]
    for comparison in verdict.comparisons:
        findings = [f"{f.model} {f.test}: now {f.status.value}" for f in comparison.new_failures]
        findings += [
            f"{c.model} {c.test} {c.metric}: {change_size(c)}, {c.outcome}"
            for c in worst_first(comparison.changes)
            if c.outcome in ("worse", "better")
        ]
        if len(findings) > _LINES_IN_A_MESSAGE:
            findings[_LINES_IN_A_MESSAGE:] = [f"and {len(findings) - _LINES_IN_A_MESSAGE} more"]
        if comparison.no_partner:
            findings.append(f"dates with no old partner: {len(comparison.no_partner)}")
        lines += [comparison.headline, *(f"- {finding}" for finding in (*findings, *comparison.notes))]
    return "\n".join([*lines, *verdict.notes[:_LINES_IN_A_MESSAGE]])
