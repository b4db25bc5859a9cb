"""`gpubench up`: starts Airflow on this machine."""

import argparse
import sys
import time
from datetime import datetime
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from gpubench_ops.cli.command import FINE, Context, Subcommand

if TYPE_CHECKING:
    from gpubench_ops.config import Config


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8080, help="on 127.0.0.1 (default: 8080)")


def _nights(config: "Config") -> str:
    from croniter import croniter

    upcoming = croniter(config.schedule, datetime.now(ZoneInfo(config.timezone))).get_next(datetime)
    return (
        f"The next night starts at {upcoming:%Y-%m-%d %H:%M %Z}. A host's first night runs at once;"
        " after that, a night whose window has closed measures nothing. Trigger gpubench_nightly to run one now."
    )


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.airflow.local import LocalAirflow
    from gpubench_ops.config import find_config
    from gpubench_ops.experiments.standalone import warehouse_if_up

    if warehouse := warehouse_if_up(context.config):  # a fault is reported now, and not in a task's log
        warehouse.close()
    config_path = find_config(arguments.config)
    assert context.config and config_path
    airflow = LocalAirflow(config_path, arguments.port)
    with airflow.running() as components:
        context.show(
            {"url": airflow.url, "user": "admin", "password_file": airflow.password_file},
            f"Airflow is up at {airflow.url}\nLog in as admin; the password is in {airflow.password_file}\n"
            f"{_nights(context.config)}\nCtrl-C stops it.",
        )
        sys.stdout.flush()
        try:
            while True:
                components.check()
                time.sleep(1)
        except KeyboardInterrupt:
            return FINE


COMMAND = Subcommand("up", "start Airflow on loopback, with its pools and DAGs", _add_arguments, _run)
