"""Comparisons as Markdown."""

import re
from collections.abc import Sequence

from gpubench_ops.records.change import Basis, Change, Comparison, Part, SeriesChange, worst_first
from gpubench_ops.records.commits import short
from gpubench_ops.reports.markdown import number, table, text

_REASONS_SHOWN = 8
_LISTS = {"kernel_options": " "} | dict.fromkeys(
    ("variables", "llama_settings", "libraries"), r" (?=[^\s=]+=)"
)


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


def changes_table(changes: Sequence[SeriesChange]) -> str:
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


def _tolerance(row: SeriesChange) -> str:
    """Of a value near zero, a percentage says nothing."""
    pct = row.tolerance_pct or 0
    return (
        f"{pct:.3g}% in {row.metric}" if pct < 100 else f"{abs(row.old or 0) * pct / 100:.3g} in {row.metric}"
    )


def noise_proviso(rows: Sequence[SeriesChange]) -> str:
    return ", if the noise is as assumed" * any(row.assumed_noise_pct for row in rows)


def gate_markdown(comparison: Comparison) -> str:
    gate = comparison.gate
    if gate.result == "pass":
        ruled = [row for row in comparison.series if row.gate and row.tolerance_pct]
        wider = {_tolerance(row): None for row in ruled if row.tolerance_pct != gate.tolerance_pct}
        if not ruled:
            return "**Gate: passed.**"
        said = f"Every row rules out a loss beyond {gate.tolerance_pct:g}%"
        said += f" ({', '.join(wider)})" * bool(wider)
        said += noise_proviso(ruled)
        return f"**Gate: passed.** {text(said)}."
    lines = [f"- {text(reason)}" for reason in gate.reasons[:_REASONS_SHOWN]]
    if left := len(gate.reasons) - len(lines):
        lines.append(f"- and {left} more, which `--json` lists")
    heading = "**Gate: failed.**" if gate.result == "fail" else "**Gate: cannot tell.**"
    return "\n\n".join(filter(None, [heading, "\n".join(lines), text(" ".join(gate.advice))]))


def what_differs(field: str, old: str, new: str) -> tuple[str, str]:
    """Leaves out the settings or libraries that both values of a field list."""
    if not (separator := _LISTS.get(field)):
        return old, new
    ours, theirs = re.split(separator, old), re.split(separator, new)
    return (
        ", ".join(one for one in ours if one not in theirs) or "none",
        ", ".join(one for one in theirs if one not in ours) or "none",
    )


def differences_table(part: Part) -> str:
    rows = [(name, *map(short, what_differs(name, *values))) for name, values in part.changed.items()]
    return table(["differs", "old", "new"], rows)


def comparison_markdown(comparison: Comparison) -> str:
    heading = (
        f"{comparison.by.capitalize()} {comparison.new} against {comparison.old}, from {comparison.evidence}."
    )
    parts = [
        *map(text, (heading, *comparison.notes)),
        *(differences_table(part) for part in comparison.parts if part.changed),
        changes_table(comparison.series),
        f"{comparison.tally}.",
    ]
    if comparison.unmatched:
        parts.append(
            f"Not measured on one side: {len(comparison.unmatched)} more series, which `--json` lists."
        )
    return "\n\n".join([*parts, gate_markdown(comparison)])
