"""`gpubench pause`: frees a host for a while."""

import argparse
import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from gpubench_ops.cli.command import FINE, Context, Subcommand
from gpubench_ops.errors import InputError
from gpubench_ops.host.files.dates import parse_moment

_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_SPAN = re.compile(r"\+?(\d{1,4}(?:\.\d+)?) *(m|mins?|minutes?|h|hours?|d|days?|w|weeks?)")
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d)? *([ap]m)?")
_OWN_ZONE = re.compile(r":\d\d.*?(z|utc|gmt|[-+]\d\d(:?\d\d)?)$")


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument(
        "--until", metavar="WHEN", help="such as 3h, 18:30 or '2027-01-04 09:00', in the config's time zone"
    )
    choice.add_argument("--resume", action="store_true", help="end the pause now")
    parser.add_argument("--host", help="which of the config's hosts this machine is")


def moment_from(typed: str, now: datetime) -> datetime:
    """`now` carries the time zone that a time without one is read in."""
    text = typed.strip().lower()
    if span := _SPAN.fullmatch(text):
        return (now.astimezone(UTC) + timedelta(**{_UNITS[span[2][0]]: float(span[1])})).astimezone(
            now.tzinfo
        )
    is_clock = _CLOCK.fullmatch(text)
    text = f"{now:%Y-%m-%d} {text}" if is_clock else text
    readings = {moment for order in ("day", "month") if (moment := parse_moment(text, order))}
    if len(readings) != 1:
        cause = "could be day or month first" if readings else "is no time"
        raise InputError(f"--until: {typed!r} {cause}; write 3h, 18:30 or 'YYYY-MM-DD HH:MM'")
    moment = readings.pop() if _OWN_ZONE.search(text) else readings.pop().replace(tzinfo=now.tzinfo)
    return moment + timedelta(days=1) if is_clock and moment <= now else moment


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.night.host_state import changing_host_state
    from gpubench_ops.records import utc_now

    host, zone = context.host, ZoneInfo(context.config.timezone)
    until = None if arguments.resume else moment_from(arguments.until, utc_now().astimezone(zone))
    if until and until <= utc_now():
        raise InputError(f"--until: {until:%Y-%m-%d %H:%M %Z} has passed")
    with changing_host_state(host) as state:
        state.paused_until = until
    if until:
        text = f"{host} is paused until {until:%Y-%m-%d %H:%M %Z}. `gpubench pause --resume` ends the pause."
        if state.live_holders:
            text += "\nIts jobs stop within seconds, and then its `after` command runs."
    else:
        text = f"{host} is not paused" + (f", but {state.refusal}" if state.refusal else ".")
    context.show({"host": host, "paused_until": until and until.isoformat()}, text)
    return FINE


COMMAND = Subcommand("pause", "free a host until a given time, or end its pause", _add_arguments, _run)
