"""Finds rows by their keys, however many those are."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from sqlalchemy import Select, bindparam, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from gpubench_ops.warehouse.tables.base import Base

_KEYS_PER_QUERY = 500

Wanted = InstrumentedAttribute[Any] | type[Base]


@cache
def _query(key: InstrumentedAttribute[Any], wanted: Wanted) -> Select[Any, Any]:
    return select(key, wanted).where(key.in_(bindparam("keys")))


def by_key(
    session: Session, key: InstrumentedAttribute[Any], wanted: Wanted, keys: Sequence[Any]
) -> dict[Any, Any]:
    """Returns a column, or the whole row, for each of the keys that is stored."""
    found: dict[Any, Any] = {}
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        found.update(
            session.execute(_query(key, wanted), {"keys": keys[start : start + _KEYS_PER_QUERY]}).all()
        )
    return found
