"""What two names stand for among stored results: dates, environments, hosts, or values of a fingerprint's field."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from gpubench_ops.config.validation import suggestion
from gpubench_ops.errors import InputError
from gpubench_ops.records import Fingerprint
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.versions import names_version
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, Series

_WITH_FIELD = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# Bare names are tried as these first, in this order.
_USUAL = ("date", "environment", "driver", "build", "host")
_SHORTEST_TYPED_COMMIT = 6


@dataclass(frozen=True)
class StoredSide:
    by: str
    name: str
    values: tuple[str, ...]  # the stored ones that the name stands for
    condition: ColumnElement[bool]


def split_field(name: str) -> tuple[str | None, str]:
    """Returns the field and the value of `FIELD=VALUE`, and no field for a bare name."""
    found = _WITH_FIELD.fullmatch(name)
    return (found[1], found[2]) if found else (None, name)


@dataclass
class _Stored:
    session: Session
    series: Collection[Series]

    @cached_property
    def fields(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for fields in self.session.scalars(select(FingerprintRow.fields)):
            for name, value in fields.items():
                found[name].add(value)
        return dict(found)

    def values(self, by: str) -> set[str]:
        if by in ("environment", "host"):
            return {one.host if by == "host" else one.environment_label for one in self.series}
        if by == "date":
            return {str(night) for night in self.session.scalars(select(MeasurementRow.night).distinct())}
        if by in ("build", "driver"):
            return set(filter(None, self.session.scalars(select(getattr(FingerprintRow, by)).distinct())))
        return self.fields.get(by, set())

    def side(self, by: str, name: str, *, in_part: bool) -> StoredSide | None:
        """With `in_part`, the start of a version will do where no value is the name itself."""
        if by == "date":
            with suppress(ValueError):
                on_it = MeasurementRow.night == date.fromisoformat(name)
                if re.fullmatch(r"\d{4}-\d\d-\d\d", name) and self.session.scalar(
                    select(MeasurementRow.id).where(on_it).limit(1)
                ):
                    return StoredSide(by, name, (name,), on_it)
            return None
        known = self.values(by)
        values = known & {name}
        if by == "build":  # as in git, the start of a commit will do
            is_long = len(name) >= _SHORTEST_TYPED_COMMIT
            values = {b for b in known if same_commit(b, name) or (is_long and b.startswith(name))}
        elif in_part and not values and by not in ("environment", "host"):
            values = {value for value in known if names_version(name, value)}
        return StoredSide(by, name, tuple(sorted(values)), self._having(by, values)) if values else None

    def _having(self, by: str, values: Collection[str]) -> ColumnElement[bool]:
        if by == "environment":
            return HISTORY_ID.in_([one.id for one in self.series if one.environment_label in values])
        if by == "host":
            return HISTORY_ID.in_([one.id for one in self.series if one.host in values])
        if by in ("build", "driver"):
            return (FingerprintRow.build if by == "build" else FingerprintRow.driver).in_(values)
        field: ColumnElement[str] = FingerprintRow.fields[by].as_string()
        return field.in_(values)

    def both(self, by: str, old: str, new: str, *, in_part: bool) -> tuple[StoredSide, StoredSide] | None:
        before, after = (self.side(by, name, in_part=in_part) for name in (old, new))
        return (before, after) if before and after else None


def _guessed(stored: _Stored, old: str, new: str) -> tuple[StoredSide, StoredSide]:
    for by in _USUAL:
        if sides := stored.both(by, old, new, in_part=False):
            return sides
    for in_part in (False, True):
        found = [
            sides for by in sorted(stored.fields) if (sides := stored.both(by, old, new, in_part=in_part))
        ]
        if len(found) > 1:
            fields = [before.by for before, _ in found]
            raise InputError(
                f"{old} and {new} are values of {' and of '.join(fields)}:"
                f" say which, as in {fields[0]}={old} {fields[0]}={new}"
            )
        if found:
            return found[0]
    for name in (old, new):
        if not any(stored.side(by, name, in_part=True) for by in (*_USUAL, *stored.fields)):
            raise InputError(
                "no stored result has the date (YYYY-MM-DD), environment, host, driver, build"
                f" or other fingerprint field {name!r}"
            )
    raise InputError(
        f"{old} and {new} are not two of a kind: give two dates, environments, hosts or values of one field"
    )


def _named(stored: _Stored, by: str, name: str) -> StoredSide:
    if side := stored.side(by, name, in_part=True):
        return side
    if values := stored.values(by):
        raise InputError(f"no stored result has the {by} {name!r}; {suggestion(name, values)}")
    if by in _USUAL or by in Fingerprint.model_fields:
        raise InputError(f"no stored result has the {by} {name!r}, nor any other")
    raise InputError(f"no stored result has a field {by!r}; {suggestion(by, {*_USUAL, *stored.fields})}")


def find_side(session: Session, series: Collection[Series], name: str) -> StoredSide:
    """Reads one name, for a comparison whose other side is not stored."""
    stored, (by, value) = _Stored(session, series), split_field(name)
    if by:
        return _named(stored, by, value)
    for by in _USUAL:
        if side := stored.side(by, name, in_part=False):
            return side
    places = stored.values("environment") | stored.values("host")
    raise InputError(f"no stored result has the environment or host {name!r}; {suggestion(name, places)}")


def find_sides(
    session: Session, series: Collection[Series], old: str, new: str, by: str | None = None
) -> tuple[StoredSide, StoredSide]:
    """Without `by` or a `FIELD=` in front, the names are of the first kind that the warehouse has both of."""
    if by is None:
        (old_field, old), (new_field, new) = split_field(old), split_field(new)
        if old_field and new_field and old_field != new_field:
            raise InputError(
                f"{old_field} and {new_field} are not two of a kind: give two values of one field"
            )
        by = old_field or new_field
    stored = _Stored(session, series)
    before, after = (_named(stored, by, old), _named(stored, by, new)) if by else _guessed(stored, old, new)
    if shared := sorted(set(before.values) & set(after.values)):
        raise InputError(f"{old} and {new} both name the {before.by} {shared[0]}: give two different ones")
    return before, after
