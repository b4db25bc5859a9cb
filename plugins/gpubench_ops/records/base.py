"""What all records share."""

import hashlib
import json
import uuid
from datetime import UTC, datetime

from pydantic import BaseModel, ConfigDict

Scalar = bool | int | float | str


class Record(BaseModel):
    """Frozen and strict about keys. A NaN survives JSON, so that the quality gate can see it."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")


def new_id() -> str:
    return uuid.uuid4().hex


def content_id(*parts: object) -> str:
    """An id that depends only on the given JSON-like values."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def utc_now() -> datetime:
    return datetime.now(UTC)
