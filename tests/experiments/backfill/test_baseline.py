from datetime import date

import pytest

from gpubench_ops.config import Config
from gpubench_ops.experiments.backfill.baseline import scheduled_at


@pytest.mark.parametrize(
    ("schedule", "start"),
    [
        ("0 1 * * *", "01:00"),
        ("30 22 * * MON-FRI", "22:30"),
        ("15 13,1 * * *", "01:15"),
        ("*/20 2-4 * * *", "02:00"),
        ("45 * * * *", "00:45"),
        ("0 3 * * 6#2", "03:00"),
        ("0 3 L * *", "03:00"),
        ("0 3 31 2 *", "03:00"),  # never comes, which is a way to switch the nights off
        ("@daily", "00:00"),
        ("@weekly", "00:00"),
    ],
)
def test_a_night_starts_at_the_schedules_first_time_of_day(schedule, start):
    config = Config(hosts={"box": {"environments": {"cpu": {}}}}, schedule=schedule, timezone="Europe/Rome")
    assert scheduled_at(config, date(2026, 7, 4)).isoformat() == f"2026-07-04T{start}:00+02:00"
