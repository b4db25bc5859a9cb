"""Versions of the convolution datasets, their shapes, and the models that use each."""

from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from gpubench_ops.warehouse.tables.base import Base


class ConvShapeRow(Base):
    __tablename__ = "conv_shapes"

    id: Mapped[str] = mapped_column(primary_key=True)  # its dataset row, without the test's name
    ndim: Mapped[int]
    group_count: Mapped[int]
    batch_size: Mapped[int]
    out_channels: Mapped[int]  # per group, as in the dataset
    in_channels: Mapped[int]
    kernel_size: Mapped[str]  # such as 3x3
    input_size: Mapped[str]
    output_size: Mapped[str]
    stride: Mapped[str]
    dilation: Mapped[str]
    padding: Mapped[str]


class ConvVersionRow(Base):
    """Every candidate has one. Only a published one has uses and changes."""

    __tablename__ = "conv_versions"

    id: Mapped[str] = mapped_column(primary_key=True)  # the result's, if a suite's run made it
    created_at: Mapped[datetime]
    folder: Mapped[str]
    method: Mapped[str]
    sha256: Mapped[str]
    torch: Mapped[str | None]
    torchvision: Mapped[str | None]
    rows_2d: Mapped[int]
    rows_3d: Mapped[int]
    added: Mapped[int]
    removed: Mapped[int]
    left_out: Mapped[int]
    published: Mapped[bool]
    refusals: Mapped[list[Any]]
    uses_id: Mapped[str | None]  # a hash of its uses, so that a night without change adds none


class ConvUseRow(Base):
    __tablename__ = "conv_uses"

    uses_id: Mapped[str] = mapped_column(primary_key=True)
    shape_id: Mapped[str] = mapped_column(ForeignKey("conv_shapes.id"), primary_key=True)
    model: Mapped[str] = mapped_column(primary_key=True)
    precision: Mapped[str] = mapped_column(primary_key=True)
    direction: Mapped[str] = mapped_column(primary_key=True)
    layout: Mapped[str] = mapped_column(primary_key=True, server_default="")  # empty for NCHW and NCDHW


class ConvChangeRow(Base):
    __tablename__ = "conv_changes"

    version_id: Mapped[str] = mapped_column(ForeignKey("conv_versions.id"), primary_key=True)
    shape_id: Mapped[str] = mapped_column(ForeignKey("conv_shapes.id"), primary_key=True)
    change: Mapped[str]  # added or removed
