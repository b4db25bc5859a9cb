"""A measured comparison as one Markdown block, to paste into a pull request. It names no host and no path."""

import re
from collections.abc import Callable, Sequence

from gpubench_ops.analysis.kernels import SlowedKernel, slowed_kernels
from gpubench_ops.records import Result, Status
from gpubench_ops.records.change import Comparison, SeriesChange
from gpubench_ops.records.commits import SNAPSHOT_PREFIX, short
from gpubench_ops.records.facts import ProfileFacts
from gpubench_ops.records.measurement import params_label
from gpubench_ops.reports.comparison import change_size, gate_markdown
from gpubench_ops.reports.kernels import kernels_replaced
from gpubench_ops.reports.markdown import number, table, text
from gpubench_ops.runner.registry import all_metrics, all_suites

_KERNELS_SHOWN = 3


def without_folders(words: str) -> str:
    """A folder's name can give away its user's."""
    return re.sub(r"(?<![\w:/.-])~?/(?:[^\s/'\"]+/)+(?=[^\s/])", "", words)


def _build(result: Result) -> str | None:
    revision = result.job.revision
    if revision and revision.commit.startswith(SNAPSHOT_PREFIX):
        return f"{revision.commit} (a working tree)"
    if revision:
        return " ".join(filter(None, [short(revision.commit), revision.subject]))
    return result.fingerprint.build


_SETUP: dict[str, Callable[[Result], str | None]] = {
    "build": _build,
    "GPU": lambda result: result.fingerprint.gpu_name,
    "driver": lambda result: result.fingerprint.driver,
    "backend": lambda result: result.job.environment.backend,
    "build options": lambda result: result.fingerprint.build_options,
    "image": lambda result: result.fingerprint.image,
    "CPU": lambda result: result.fingerprint.cpu,
    "system": lambda result: ", ".join(filter(None, [result.fingerprint.os, result.fingerprint.kernel])),
    "model": lambda result: result.job.model.name,
    "flags": lambda result: params_label(result.job.flags) or "default",
}


def setup_of(pairs: Sequence[tuple[Result, Result]]) -> dict[str, tuple[str, str]]:
    def of_side(read: Callable[[Result], str | None], side: int) -> str:
        return "; ".join(dict.fromkeys(filter(None, (read(pair[side]) for pair in pairs))))

    both = {name: (of_side(read, 0), of_side(read, 1)) for name, read in _SETUP.items()}
    return {name: values for name, values in both.items() if any(values)}


def kernel_line(kernel: SlowedKernel) -> str:
    change = kernel.change
    if change is None:
        return f"{kernel.name} (new, {kernel.added_us:,.0f} us)"
    interval = "" if change.low_pct is None else f", {change.low_pct:+.1f}% to {change.high_pct:+.1f}%"
    return f"{kernel.name} ({change.change_pct:+.1f}%{interval})"


def kernels_that_moved(pairs: Sequence[tuple[Result, Result]]) -> list[str]:
    """Returns a line for each of the kernels that lost most time in one case's pairs, and that gained most."""
    profiles = [(ProfileFacts.of(old).profiles, ProfileFacts.of(new).profiles) for old, new in pairs]
    lines = []
    for test in dict.fromkeys(test for old, _ in profiles for test in old):
        both = [(old[test], new[test]) for old, new in profiles if old.get(test) and new.get(test)]
        where = f"{pairs[0][1].job.subject}, {test}"
        lines += [
            f"{where}: slower: {kernel_line(kernel)}" for kernel in slowed_kernels(both)[:_KERNELS_SHOWN]
        ]
        for kernel in slowed_kernels([(new, old) for old, new in both])[:_KERNELS_SHOWN]:
            was = kernel.change and (kernel.change.old, kernel.change.new)
            size = f"{100 * (was[0] / was[1] - 1):+.1f}%" if was and was[0] and was[1] else "gone"
            lines.append(f"{where}: faster: {kernel.name} ({size})")
    return lines + kernels_replaced(pairs)


def setup_table(setup: dict[str, tuple[str, str]]) -> str:
    rows = [
        (name, old or "unknown", "the same" if old == new else new or "unknown")
        for name, (old, new) in setup.items()
    ]
    return table(["", "old", "new"], rows)


def _quantity(row: SeriesChange) -> str:
    metric = all_metrics().get(row.metric)
    return metric.quantity if metric else "other"


def _name(row: SeriesChange, several_places: bool) -> str:
    return " / ".join([*[row.environment] * several_places, row.model])


def _not_fine(title: str, rows: Sequence[SeriesChange]) -> str | None:
    """Tells output that is wrong from a check that could not run, which says nothing of the output."""
    if wrong := [row for row in rows if row.new_basis.failure is Status.WRONG_OUTPUT]:
        on_both = all(row.old_basis.failure is Status.WRONG_OUTPUT for row in wrong)
        return f"**{title}: wrong** on {'both sides' if on_both else 'the new side'}."
    if stopped := [row for row in rows if row.gate in ("fail", "undecided") and row.why_no_value]:
        return f"**{title}: the check could not run** ({text(stopped[0].why_no_value)})."
    if any(row.new_basis.failures for row in rows):
        return f"**{title}: the check could not run** every time on the new side."
    if all(row.outcome == "not measured" for row in rows):
        return f"**{title}:** not checked."
    return None


def _output(rows: Sequence[SeriesChange]) -> str:
    if said := _not_fine("Output", rows):
        return said
    if any(row.outcome == "mended" for row in rows):
        return "**Output:** the old side failed its check, so the new one was held only to itself."
    if any(row.outcome == "undecided" for row in rows):
        return "**Output:** it differs, and there were too few runs to tell which side is right."
    largest = max((row.new or 0 for row in rows if row.metric == "kl_divergence"), default=None)
    return "**Output:** agrees" + ("." if largest is None else f" (KL divergence at most {largest:.2g}).")


def _checks(rows: Sequence[SeriesChange]) -> list[str]:
    checks = [row for row in rows if _quantity(row) == "output"]
    apart = {name: suite.when_fine for name, suite in all_suites().items() if suite.when_fine}
    lines = [_output([row for row in checks if row.suite not in apart])]
    if timed := [row for row in rows if (metric := all_metrics().get(row.metric)) and metric.checked]:
        said = _not_fine("Operations", timed) or "**Operations:** their results agree with the reference."
        lines = [*lines * bool(checks), said]
    for suite, fine in apart.items():
        if own := [row for row in checks if row.suite == suite]:
            lines.append(_not_fine(suite.title(), own) or f"**{suite.title()}:** {fine}.")
    return lines


def answer_markdown(comparison: Comparison) -> str:
    rows = comparison.series
    places = len({row.environment for row in rows}) > 1
    sized = [row for row in rows if row.has_values and _quantity(row) != "output"]
    lists = {
        title: dict.fromkeys(
            f"{_name(r, places)}, {r.test}: {r.why_no_value}" for r in rows if r.outcome == outcome
        )
        for title, outcome in (
            ("New failures", "newly failing"),
            ("Fixed", "mended"),
            ("Not compared", "not measured"),
        )
    } | {"Kernels that moved": dict.fromkeys(comparison.kernels)}
    changes = [
        [
            *(_name(row, places), row.test, row.metric),
            *("-" if value is None else number(value) for value in (row.old, row.new)),
            *(change_size(row), row.outcome, f"{row.pairs}{' in turns' * (row.method == 'turns')}"),
        ]
        for row in sized
    ]
    sides = comparison.parts[0].title if comparison.parts else f"{comparison.new} against {comparison.old}"
    parts = [
        f"### {text(sides)}: {comparison.tally}",
        setup_table(comparison.setup),
        table(["model", "test", "metric", "old", "new", "change", "outcome", "pairs"], changes)
        if changes
        else "",
        *_checks(rows),
        *(
            "\n".join([f"**{title}:**", "", *(f"- {text(line)}" for line in lines)])
            for title, lines in lists.items()
            if lines
        ),
        *map(text, comparison.notes),
        gate_markdown(comparison),
        text(f"From {comparison.evidence}."),
    ]
    return without_folders("\n\n".join(filter(None, parts)))
