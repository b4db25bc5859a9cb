"""`gpubench alerts`: lists, shows and triages alerts, and tries their routes."""

import argparse
import logging
from datetime import date

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Context, Subcommand, refuse_unused
from gpubench_ops.errors import InputError

log = logging.getLogger(__name__)

_ACTIONS = {
    "list": "the alerts that are not over (the default)",
    "show": "one alert, with its evidence",
    "upstream": "its facts as Markdown, with plain llama.cpp commands",
    "ack": "seen: it stays open",
    "accept": "its series, at their sizes, are the new baseline",
    "mute": "quiet until a date",
    "reopen": "take back ack, mute or accept",
    "exclude": "keep a result, by its id, out of every history",
    "include": "let it back in",
    "test": "send a trial message on every route",
    "deliver": "send what waits",
}
_TAKEN_BY = {
    "all": ("list",),
    "until": ("mute",),
    "note": ("ack", "accept", "mute", "reopen", "exclude", "include"),
}


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = "; ".join(f"{name}: {meaning}" for name, meaning in _ACTIONS.items())
    parser.add_argument("action", nargs="?", default="list", choices=_ACTIONS, metavar="ACTION", help=actions)
    parser.add_argument("id", nargs="?", metavar="ID")
    parser.add_argument("--until", type=date.fromisoformat, metavar="YYYY-MM-DD", help="for mute")
    parser.add_argument("--note", help="kept with the alert or the excluded result")
    parser.add_argument("--all", action="store_true", help="list those that are over too, and every suspect")


def _list(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.alerts.lifecycle import LISTED
    from gpubench_ops.alerts.listing import list_alerts

    with context.warehouse.reading() as session:
        listing = list_alerts(session, None if arguments.all else LISTED)
    context.show(listing.model_dump(mode="json"), listing.text(every_suspect=arguments.all))
    return FINE


def _test(context: Context) -> int:
    from gpubench_ops.alerts.outbox import send

    settings = context.config.alerts
    if not settings.routes:
        raise InputError("the config has no `alerts.routes`: see docs/alerts.md")
    body = "This is a trial from `gpubench alerts test`. Nothing is wrong."
    errors = {
        name: send(settings, name, "info", "[gpubench] Trial message", body) for name in settings.routes
    }
    context.show(
        {"errors": errors}, "\n".join(f"{name}: {error or 'sent'}" for name, error in errors.items())
    )
    return FOUND_A_PROBLEM if any(errors.values()) else FINE


def _deliver(context: Context) -> int:
    from gpubench_ops.experiments.investigation import tell

    left = list(map(str, tell(context.warehouse, context.config.alerts)))
    context.show({"undelivered": left}, "\n".join(left) or "Nothing waits.")
    return FOUND_A_PROBLEM if left else FINE


def _user() -> str:
    import psutil

    return psutil.Process().username()


def _exclude(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.alerts import triage
    from gpubench_ops.alerts.detection import analyse

    reason = (arguments.note or "excluded by hand") if arguments.action == "exclude" else None
    with context.warehouse.writing() as session:
        change = triage.exclude if reason else triage.include
        result_id = change(session, arguments.id, arguments.note, _user())
    analyse(context.warehouse, context.alert_settings)
    context.show({"result": result_id, "excluded": reason}, f"Result {result_id} is {arguments.action}d.")
    return FINE


def _triage(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.alerts import triage, upstream, wording
    from gpubench_ops.alerts.view import view_alert
    from gpubench_ops.reports.links import dashboard_link

    if not arguments.id.isdecimal():
        raise InputError(f"an alert's id is a number, not {arguments.id!r}")
    alert_id, who = int(arguments.id), _user()
    with context.warehouse.writing() as session:
        if arguments.action == "mute":
            if arguments.until is None:
                raise InputError("mute needs --until YYYY-MM-DD")
            triage.mute(session, alert_id, arguments.until, arguments.note, who)
        elif change := {"ack": triage.acknowledge, "accept": triage.accept, "reopen": triage.reopen}.get(
            arguments.action
        ):
            change(session, alert_id, arguments.note, who)
        alert = view_alert(session, triage.find_alert(session, alert_id))
        if arguments.action == "upstream":
            markdown = upstream.upstream_markdown(session, alert)
            log.warning(upstream.POLICY)
            context.show({"markdown": markdown}, markdown)
            return FINE
    body = wording.body(alert, dashboard_link(f"alerts/{alert.id}", context.alert_settings.base_url))
    results = [
        f"Latest result: {series.bad_result_id}" for series in alert.series[:1] if series.bad_result_id
    ]
    context.show(
        alert.model_dump(mode="json"),
        "\n".join([wording.title(alert), f"State: {alert.state}", body, *results]),
    )
    return FINE


def _run(arguments: argparse.Namespace, context: Context) -> int:
    for option, actions in _TAKEN_BY.items():
        if arguments.action not in actions:
            refuse_unused(arguments, [option], f"is for {', '.join(actions)}, and not for {arguments.action}")
    if arguments.id is not None and arguments.action in ("list", "test", "deliver"):
        raise InputError(f"`alerts {arguments.action}` takes no id")
    if arguments.action == "list":
        return _list(arguments, context)
    if arguments.action in ("test", "deliver"):
        return _test(context) if arguments.action == "test" else _deliver(context)
    if arguments.id is None:
        raise InputError(f"`alerts {arguments.action}` needs an id")
    return (
        _exclude(arguments, context)
        if arguments.action in ("exclude", "include")
        else _triage(arguments, context)
    )


COMMAND = Subcommand("alerts", "list and triage alerts, and try their routes", _add_arguments, _run)
