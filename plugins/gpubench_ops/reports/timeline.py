"""A series' history, with its noise band, its steps and what changed on each night."""

from dataclasses import dataclass
from datetime import date

from sqlalchemy.orm import Session

from gpubench_ops.analysis import change_points
from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.analysis.noise_band import noise_band
from gpubench_ops.analysis.scale import percent_change
from gpubench_ops.records.history import Night
from gpubench_ops.warehouse.catalogue import read_fingerprints
from gpubench_ops.warehouse.history import read_histories


@dataclass(frozen=True)
class Moment:
    night: Night
    fingerprint: dict[str, str]
    changed: dict[str, tuple[str, str]]  # since each field was last known
    band: tuple[float, float, float] | None  # level, low, high
    step_pct: float | None  # between the two levels as drawn, on the first night of the new one

    @property
    def date(self) -> date:
        return self.night.night


def read_timeline(session: Session, history_id: int) -> list[Moment]:
    nights = read_histories(session, [history_id])[history_id]
    fingerprints = read_fingerprints(session, (night.fingerprint_id for night in nights))
    values = [night.value if night.valid else None for night in nights]
    band, steps = noise_band(values), set(change_points(values))
    known: dict[str, str] = {}
    moments = []
    for index, night in enumerate(nights):
        fingerprint = fingerprints[night.fingerprint_id]
        step_pct = percent_change(band[index - 1][0], band[index][0]) if index in steps else None
        changed = changed_fields(known, fingerprint)
        moments.append(Moment(night, fingerprint, changed, band[index] if band else None, step_pct))
        known |= fingerprint
    return moments
