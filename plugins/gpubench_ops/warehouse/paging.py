"""A long list, a page at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

PAGE_SIZE = 50

Item = TypeVar("Item")


@dataclass(frozen=True)
class Page(Generic[Item]):
    items: Sequence[Item]
    number: int
    total: int
    size: int

    @property
    def last(self) -> int:
        return _last(self.total, self.size)


def _last(total: int, size: int) -> int:
    return max(1, -(-total // size))


def page_of(items: Sequence[Item], number: int, size: int = PAGE_SIZE) -> Page[Item]:
    """A page past the end is the last one, since a list may have shrunk since the link was made."""
    number = min(number, _last(len(items), size))
    return Page(items[(number - 1) * size : number * size], number, len(items), size)


def read_page(session: Session, query: Select[Any], number: int, size: int = PAGE_SIZE) -> Page[Any]:
    total = session.scalar(select(func.count()).select_from(query.order_by(None).subquery())) or 0
    number = min(number, _last(total, size))
    return Page(session.scalars(query.limit(size).offset((number - 1) * size)).all(), number, total, size)
