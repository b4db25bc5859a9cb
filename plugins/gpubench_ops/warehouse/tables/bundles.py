"""Other people's results. They are in no series, so no history, baseline or alert can meet them."""

from datetime import datetime
from typing import Any

from sqlalchemy.orm import Mapped, mapped_column

from gpubench_ops.warehouse.tables.base import Base


class BundleRow(Base):
    __tablename__ = "bundles"

    id: Mapped[str] = mapped_column(primary_key=True)  # a hash of the document
    name: Mapped[str]
    imported_at: Mapped[datetime]
    document: Mapped[dict[str, Any]]  # a records.bundle.Bundle
