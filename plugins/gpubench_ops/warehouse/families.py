"""The sizes of families: the many series of one suite and model that are judged together."""

from collections.abc import Callable, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.warehouse.tables.results import Series

_KEY = ("host", "gpu", "environment", "variant", "suite", "suite_version", "model")


def family_sizes(
    session: Session, histories: Sequence[Series], in_family: Callable[[Series], bool]
) -> dict[int, int]:
    """Returns each series' family's size, which is 1 for a series that is in none."""
    keys = {one.id: tuple(getattr(one, name) for name in _KEY) for one in histories if in_family(one)}
    sizes = {}
    for key in set(keys.values()):
        query = select(Series).filter_by(**dict(zip(_KEY, key, strict=True)), watched=True)
        sizes[key] = max(sum(map(in_family, session.scalars(query))), 1)
    return {one.id: sizes[keys[one.id]] if one.id in keys else 1 for one in histories}
