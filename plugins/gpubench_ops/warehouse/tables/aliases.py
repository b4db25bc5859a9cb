"""Old names, and what they are called now."""

from sqlalchemy.orm import Mapped, mapped_column

from gpubench_ops.warehouse.tables.base import Base


class Alias(Base):
    __tablename__ = "aliases"

    kind: Mapped[str] = mapped_column(primary_key=True)  # the column of `series` that holds the name
    old: Mapped[str] = mapped_column("old_name", primary_key=True)
    new: Mapped[str] = mapped_column("new_name")
