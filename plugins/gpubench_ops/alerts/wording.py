"""An alert in words."""

from itertools import islice

from gpubench_ops.alerts.view import AlertView, SeriesView
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.commits import short
from gpubench_ops.records.libraries import library_changes
from gpubench_ops.records.measurement import params_label
from gpubench_ops.records.result import show_command
from gpubench_ops.warehouse.tables.alerts import LAGGING

_SERIES_SHOWN = 8
_CAUSES = {"code": "the code", "driver": "the driver", "environment": "the environment", "host": "the host"}


def size(change_pct: float, low_pct: float | None, high_pct: float | None) -> str:
    interval = "" if low_pct is None or high_pct is None else f" ({low_pct:+.1f}% to {high_pct:+.1f}%)"
    return f"{change_pct:+.1f}%{interval}"


def series_line(series: SeriesView) -> str:
    names = " / ".join(
        name for name in (series.host, series.environment_label, series.model, series.test_label) if name
    )
    if series.change_pct is None:
        what = series.status or series.metric or ""
    else:
        what = f"{series.metric} {size(series.change_pct, series.low_pct, series.high_pct)}"
    return ", ".join([f"{names}: {what}", f"first bad night {series.first_bad_date}", *remarks(series)])


def remarks(series: SeriesView) -> list[str]:
    """Returns what has become of one of an alert's series."""
    if series.resolved_date:
        return [f"{series.resolution or 'over'} on {series.resolved_date}"]
    if series.lapsed:
        return [
            "no longer measured" if series.lapsed == "stale" else "withdrawn: the evidence no longer shows it"
        ]
    said = {
        "accepted": series.accepted,
        "unverified: not yet proven at this commit": not series.verified,
        f"since then {series.partly_fixed}": series.partly_fixed,
        f"reverting the commit on a later build gives back {series.revert_pct or 0:.1f}%": series.revert_pct,
    }
    return [remark for remark, holds in said.items() if holds]


def cause_line(alert: AlertView) -> str:
    bisection = alert.bisection
    if alert.kind == LAGGING and alert.cause != "unknown":
        return f"possibly {_CAUSES[alert.cause]}, from what differs; no experiment has tested that"
    if bisection and alert.cause == "code":
        return f"code, {bisection_line(bisection)}"
    if bisection and bisection.culprit:
        return f"{alert.cause}, which slows only builds from {bisection_line(bisection)}"
    return alert.cause


def ending_line(alert: AlertView) -> str | None:
    """Says how a resolved alert ended. Where nothing is shown to have fixed it, it says what changed that night."""
    if not alert.resolution:
        return None
    ended = (series for series in alert.series if series.resolution == alert.resolution and series.ended_by)
    said = " ".join([alert.resolution, *(str(series.ended_by) for series in islice(ended, 1))])
    changes = "; ".join(field_change(name, *both) for name, both in alert.ended_with.items())
    return f"{said}. Changed that night: {changes}" if changes and not said.startswith("fixed by ") else said


def gains_line(alert: AlertView) -> str:
    lines = (
        f"{s.model} / {s.test_label}: {s.metric} {s.change_pct:+.1f}%" for s in alert.gains[:_SERIES_SHOWN]
    )
    return "; ".join(lines)


def bisection_line(bisection: Bisection) -> str:
    if culprit := bisection.culprit:
        proof = (
            f"{size(culprit.change_pct, culprit.low_pct, culprit.high_pct)} against"
            if culprit.change_pct
            else f"newly failing ({culprit.reason}), unlike"
            if culprit.reason
            else "newly failing, unlike"
        )
        return f'commit {short(culprit.commit)} "{culprit.subject}": {proof} its parent, on {bisection.case}'
    good, bad = bisection.narrowed or (bisection.good, bisection.bad)
    return f"a commit in {short(good)}..{short(bad)} ({bisection.conclusion or 'the bisection goes on next night'})"


def field_change(name: str, old: str, new: str) -> str:
    return (
        f"{name}: {library_changes(old, new)}"
        if name == "libraries"
        else f"{name} {short(old)} -> {short(new)}"
    )


def _cause(alert: AlertView) -> str:
    if alert.bisection and alert.bisection.culprit and alert.cause == "code":
        own = f"{alert.project} " * (alert.project not in (None, "llama.cpp"))
        doubt = "possibly " * (not all(series.verified for series in alert.series[:1]))
        return (
            f"{doubt}{own}commit {short(alert.bisection.culprit.commit)} ({alert.bisection.culprit.subject})"
        )
    if alert.cause == "unknown":
        return "cause unknown"
    fields = [name for name in alert.changed if (name == "build") == (alert.cause == "code")]
    name = next((name for name in ("driver", "image") if name in fields), fields[0] if fields else None)
    if name is None:
        return _CAUSES[alert.cause]
    old, new = alert.changed[name]
    return (
        f"{alert.project or 'build'} {short(old)}..{short(new)}"
        if name == "build"
        else field_change(name, old, new)
    )


def _set_apart(alert: AlertView) -> str:
    names = list(alert.changed)
    if len(names) == 1:
        return differences(alert)[0]
    return f"it differs in {', '.join(names)}" if names else "nothing recorded sets it apart"


def differences(alert: AlertView) -> list[str]:
    """Words each field that changed, or that sets a lagging host apart."""
    return [
        f"{name} {short(new)} against {short(old)}"
        if alert.kind == LAGGING and name != "libraries"
        else field_change(name, old, new)
        for name, (old, new) in alert.changed.items()
    ]


def title(alert: AlertView) -> str:
    kind = f"{'Provisional ' if alert.provisional else ''}{alert.kind}".capitalize()
    if not alert.series:
        return f"{kind}: now part of another alert"
    lead = alert.series[0]
    if lead.change_pct is not None and alert.kind != "budget":
        what = f"{lead.test} {lead.metric} {lead.change_pct:+.1f}%"
    else:
        said = f"{lead.metric} {lead.evidence}" if alert.kind == "budget" else lead.status
        what = " ".join(filter(None, [lead.test, said]))
        what = what.replace(str(lead.status), str(lead.status).replace("_", " "))
    where = ", ".join(
        name for name in (lead.environment_label or lead.host, lead.model, params_label(alert.flags)) if name
    )
    real = [series for series in alert.series if series.lapsed != "withdrawn"] or alert.series
    count = sum(not (series.resolved_date or series.lapsed) for series in real) or len(real)
    more = f" and {count - 1} more" if count > 1 else ""
    if alert.kind == LAGGING:
        return f"{kind}: {lead.host} against like hosts, {what} ({where}){more}: {_set_apart(alert)}"
    return f"{kind}: {what} ({where}){more}" + ("" if alert.kind == "missing" else f": {_cause(alert)}")


def body(alert: AlertView, link: str | None) -> str:
    lines = [f"Ended: {ending_line(alert)}"] * bool(alert.resolution) + [f"Cause: {cause_line(alert)}"]
    if alert.kind != "missing":
        label = "Sets it apart" if alert.kind == LAGGING else "Changed"
        lines.append(f"{label}: {'; '.join(differences(alert)) or 'nothing that gpubench records'}")
    lines += [f"Evidence: {series.evidence}" for series in alert.series[:1]]
    lines.append("")
    for series in alert.series[:_SERIES_SHOWN]:
        lines += [f"- {series_line(series)}", *(f"  {line}" for line in series.ran)]
    if len(alert.series) > _SERIES_SHOWN:
        lines.append(f"- and {len(alert.series) - _SERIES_SHOWN} more")
    extras = {
        "The same commit gains": gains_line(alert),
        "Did not move in": ", ".join(alert.unmoved),
        "Did not move under": "; ".join(alert.unmoved_settings),
        "Kernels that slowed": "; ".join(alert.kernels),
        "Triage": "; ".join(map(str, alert.triage)),
        "Reproduce": alert.reproduce,
        "Log": next(
            (f"`{show_command(s.bad_result_id)}`" for s in alert.series if s.status and s.bad_result_id), None
        ),
        "Details": " or ".join(filter(None, [link, f"`gpubench alerts show {alert.id}`"])),
    }
    return "\n".join([*lines, "", *(f"{name}: {value}" for name, value in extras.items() if value)])
