"""The `alerts` section of gpubench.yaml."""

from gpubench_ops.records import Record


class AlertSettings(Record):
    pass
