"""Holds a measurement, live or imported, to what the registry says of its metric."""

from gpubench_ops.records import Measurement, Status
from gpubench_ops.records.units import UNKNOWN_UNIT
from gpubench_ops.runner.registry import all_metrics


def normalised(measurement: Measurement) -> Measurement:
    """Returns the measurement in its metric's unit and direction, and as a failure if the metric says so.

    It is watched only if both it and its metric are. One whose metric no suite declares, or whose unit does
    not convert to the metric's, is returned as it is.
    """
    metric = all_metrics().get(measurement.metric)
    if metric is None:
        return measurement
    if measurement.unit == UNKNOWN_UNIT:
        measurement = measurement.replace(unit=metric.unit)
    if (converted := measurement.in_unit(metric.unit)) is None:
        return measurement
    watched = converted.watched and metric.watched
    if (converted.better, converted.watched) != (metric.better, watched):
        converted = converted.replace(better=metric.better, watched=watched)
    if metric.non_finite_fails and converted.status is Status.OK and (number := converted.non_finite):
        return converted.replace(value=None, status=Status.NO_RESULT, reason=f"measured as {number}")
    return converted
