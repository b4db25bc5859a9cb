"""Made-up histories, stored and analysed night by night."""

import random

from gpubench_ops.alerts.detection import analyse
from gpubench_ops.alerts.lifecycle import ACTIVE
from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.records import Purpose
from tests import made


def noisy(level, count, seed=0, spread=0.005):
    rng = random.Random(f"{seed} {level}")
    return [level * rng.gauss(1, spread) for _ in range(count)]


def add(warehouse, values, *, start=0, point=made.PP512, purpose=Purpose.NIGHTLY, fingerprint=None, **job):
    """`fingerprint` gives a night's fields from its number."""
    results = [
        made.result(
            made.job(number, points=(point,), purpose=purpose, **job),
            [value],
            fingerprint=fingerprint(number) if fingerprint else {},
        )
        for number, value in enumerate(values, start)
    ]
    made.store(warehouse, results)
    return results


def switching(at, **fields):
    """Each field takes its second value from that night on."""
    return lambda number: {name: values[number >= at] for name, values in fields.items()}


def checked(warehouse, settings=None, states=ACTIVE, now=None):
    analyse(warehouse, settings or AlertSettings(), now=now)
    with warehouse.reading() as session:
        return list_alerts(session, states)
