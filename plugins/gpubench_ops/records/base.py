"""What all records share."""

import hashlib
import json
import uuid
from datetime import UTC, datetime
from functools import cache
from typing import Self

from pydantic import BaseModel, ConfigDict

Scalar = bool | int | float | str


class Record(BaseModel):
    """Frozen and strict about keys. A NaN survives JSON, so that the quality gate can see it."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    def replace(self, **fields: object) -> Self:
        """Returns a copy with these fields changed. It is validated, so a wrong name or type raises at once."""
        kept = {name: getattr(self, name) for name in self.model_fields_set | _generated_fields(type(self))}
        return self.model_validate(kept | fields)


@cache
def _generated_fields(kind: type[Record]) -> frozenset[str]:
    """Returns the fields, such as an id, whose default would come out differently in a copy."""
    return frozenset(name for name, field in kind.model_fields.items() if field.default_factory)


def new_id() -> str:
    return uuid.uuid4().hex


def content_id(*parts: object) -> str:
    """An id that depends only on the given JSON-like values."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def utc_now() -> datetime:
    return datetime.now(UTC)
