"""An alert's facts for a report to llama.cpp, with commands that need no gpubench. A person writes the report."""

import shlex
from collections.abc import Iterator

from sqlalchemy.orm import Session

from gpubench_ops.alerts.view import AlertView, SeriesView
from gpubench_ops.alerts.wording import bisection_line, size
from gpubench_ops.errors import InputError
from gpubench_ops.records import Result
from gpubench_ops.records.commits import is_commit, short
from gpubench_ops.reports.answer import setup_of, setup_table, without_folders
from gpubench_ops.reports.markdown import table, text
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.warehouse.results import read_result

POLICY = (
    "llama.cpp forbids automated and machine-written posts. Check these facts, and write the report yourself."
)
_OURS_ALONE = {
    "--alias": 1,
    "--api-key": 1,
    "--api-prefix": 1,
    "--ssl-cert-file": 1,
    "--host": 1,
    "--port": 1,
    "--output": 1,
    "--progress": 0,
}  # with their number of values


def _result(session: Session, result_id: str | None) -> Result | None:
    stored = read_result(session, result_id) if result_id else None
    return stored.result if stored else None


def _plain(command: tuple[str, ...]) -> Iterator[str]:
    """Leaves out the container's command in front, and what only gpubench needs."""
    start = next(
        (
            at
            for at, word in enumerate(command)
            if word.rpartition("/")[2].startswith("llama-") and "/" in word
        ),
        0,
    )
    words = iter(command[start:])
    yield f"build/bin/{next(words).rpartition('/')[2]}"
    for word in words:
        if word not in _OURS_ALONE:
            yield word.rpartition("/")[2] if word.startswith("/") else word
        elif _OURS_ALONE[word]:
            next(words, None)


def _commands(alert: AlertView, lead: SeriesView, bad: Result) -> list[str]:
    own = [
        m for m in bad.measurements if (m.test, m.metric, m.params) == (lead.test, lead.metric, lead.params)
    ]
    runs = [bad.runs[at] for m in own for at in m.runs if at < len(bad.runs)] or bad.runs[-1:]
    lines = list(dict.fromkeys(shlex.join(_plain(run.command)) for run in runs if run.command))
    if (suite := all_suites().get(bad.job.suite)) and (hint := suite.reproduction_hint(lead.test_label)):
        lines.append(f"# {hint}")
    builds = alert.changed.get("build", ())
    if not builds or not all(map(is_commit, builds)):
        return lines
    options = (bad.fingerprint.build_options or "").split()
    cmake = ["cmake", "-B", "build", *(f"-D{option}" for option in options if "=" in option)]
    return [
        f"for commit in {shlex.join(map(short, builds))}; do",
        '  git checkout "$commit"',
        f"  {shlex.join(cmake)} && cmake --build build --config Release -j 8",
        *(f"  {line}" for line in lines),
        "done",
    ]


def upstream_markdown(session: Session, alert: AlertView) -> str:
    lead = alert.series[0] if alert.series else None
    bad = lead and _result(session, lead.bad_result_id)
    if not (lead and bad and bad.runs and alert.project == "llama.cpp"):
        raise InputError(f"alert {alert.id} does not come from a run of llama.cpp that gpubench made")
    setup = setup_of([(_result(session, lead.good_result_id) or bad, bad)])
    if builds := alert.changed.get("build"):
        setup["build"] = short(builds[0]), short(builds[1])
    rows = [
        [
            *(s.model, s.test_label, s.metric or "", s.first_bad_date),
            s.status or "" if s.change_pct is None else size(s.change_pct, s.low_pct, s.high_pct),
        ]
        for s in alert.series
    ]
    checks_output = (
        "wrong" if any(s.status == "wrong_output" for s in alert.series) else "not part of this alert"
    )
    parts = [
        setup_table(setup),
        ""
        if not alert.bisection
        else text(f"First bad commit: {bisection_line(alert.bisection.replace(case=lead.test_label))}"),
        table(["model", "test", "metric", "first bad night", "change"], rows),
        text(f"Evidence: {lead.evidence}. Output: {checks_output}."),
        "\n".join(
            text(line) for line in [f"Kernels that slowed: {'; '.join(alert.kernels)}"] if alert.kernels
        ),
    ]
    facts = without_folders("\n\n".join(filter(None, parts)))
    # An indented block, which no backticks in a name can end.
    return f"{facts}\n\nTo reproduce:\n\n" + "\n".join(f"    {line}" for line in _commands(alert, lead, bad))
