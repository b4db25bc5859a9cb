"""A comparison that answers "may I roll this out?", as a report and as a short message."""

from gpubench_ops.records.change import Comparison, Part, SeriesChange, tally, worst_first
from gpubench_ops.reports.comparison import (
    changes_table,
    differences_table,
    gate_markdown,
    noise_proviso,
    outcome_in_words,
)
from gpubench_ops.reports.markdown import table, text
from gpubench_ops.runner.registry import all_metrics

_LINES_IN_A_MESSAGE = 5
_SECTIONS = ("New failures", "Speed", "Memory", "Output", "Other", "Failed before, works now", "Not compared")
_WITHOUT_VALUES = {
    "newly failing": "New failures",
    "mended": "Failed before, works now",
    "not measured": "Not compared",
}


def answer_line(verdict: Comparison) -> str:
    """Says yes, no, or what is still unknown."""
    gate = verdict.gate
    if gate.result == "pass":
        said = f"Yes: nothing fails anew, and every test rules out a loss beyond {gate.tolerance_pct:g}%"
        said += ", or more in a noisy metric" * any(
            (row.tolerance_pct or 0) > gate.tolerance_pct for row in verdict.series
        )
        said += noise_proviso(verdict.series)
        has_output = any(_section(row) == "Output" for row in verdict.series)
        return f"{said}." + " Output was not checked." * (not has_output)
    more = f" (and {len(gate.reasons) - 1} more)" * (len(gate.reasons) > 1)
    return f"{'No' if gate.result == 'fail' else 'Still unknown'}: {gate.reasons[0].rstrip('.')}{more}."


def _section(row: SeriesChange) -> str:
    metric = all_metrics().get(row.metric)
    return _WITHOUT_VALUES.get(row.outcome) or (metric.quantity if metric else "other").capitalize()


def _headline(part: Part, rows: list[SeriesChange]) -> str:
    return f"{part.place}: {part.title}: {tally(row.outcome for row in rows)}"


def _part(part: Part, rows: list[SeriesChange]) -> list[str]:
    blocks = [differences_table(part)] if part.changed else []
    for section in _SECTIONS:
        if own := [row for row in rows if _section(row) == section]:
            blocks += [f"### {section}", changes_table(own)]
    if part.no_partner:
        days = [(day, "; ".join(cases)) for day, cases in sorted(part.no_partner.items())]
        blocks += ["### Dates with no old partner", table(["date", "cases"], days)]
    return blocks


def driver_verdict_markdown(verdict: Comparison) -> str:
    blocks = [f"# {text(verdict.title)}", f"**{text(answer_line(verdict))}**"]
    for index, part in enumerate(verdict.parts):
        rows = verdict.rows_of(index)
        heading = _headline(part, rows) if len(verdict.parts) > 1 else part.place
        blocks += [f"## {text(heading)}", *_part(part, rows)]
    blocks += ["## What it rests on", text(f"From {verdict.evidence}."), *map(text, verdict.notes)]
    return "\n\n".join([*blocks, gate_markdown(verdict)]) + "\n"


def driver_verdict_message(verdict: Comparison) -> str:
    """Plain text: the answer, and each part's largest findings."""
    lines = [answer_line(verdict)]
    for index, part in enumerate(verdict.parts):
        rows = verdict.rows_of(index)
        findings = [
            f"{row.model} {row.test} {row.metric}: {outcome_in_words(row)}"
            for row in worst_first(rows)
            if row.is_worse or row.outcome == "better"
        ]
        if len(findings) > _LINES_IN_A_MESSAGE:
            findings[_LINES_IN_A_MESSAGE:] = [f"and {len(findings) - _LINES_IN_A_MESSAGE} more"]
        if part.no_partner:
            findings.append(f"dates with no old partner: {len(part.no_partner)}")
        lines += [_headline(part, rows), *(f"- {finding}" for finding in findings)]
    unknown = verdict.gate.reasons[1:] if verdict.gate.result == "undecided" else ()
    rest = [*unknown, *verdict.notes][:_LINES_IN_A_MESSAGE]
    return "\n".join([*lines, *rest, *verdict.gate.advice, f"From {verdict.evidence}."])
