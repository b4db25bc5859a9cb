"""Add convolution datasets."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "conv_shapes",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("ndim", sa.Integer(), nullable=False),
        sa.Column("group_count", sa.Integer(), nullable=False),
        sa.Column("batch_size", sa.Integer(), nullable=False),
        sa.Column("out_channels", sa.Integer(), nullable=False),
        sa.Column("in_channels", sa.Integer(), nullable=False),
        sa.Column("kernel_size", sa.Text(), nullable=False),
        sa.Column("input_size", sa.Text(), nullable=False),
        sa.Column("output_size", sa.Text(), nullable=False),
        sa.Column("stride", sa.Text(), nullable=False),
        sa.Column("dilation", sa.Text(), nullable=False),
        sa.Column("padding", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_conv_shapes")),
    )
    op.create_table(
        "conv_versions",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("torch", sa.Text(), nullable=True),
        sa.Column("torchvision", sa.Text(), nullable=True),
        sa.Column("rows_2d", sa.Integer(), nullable=False),
        sa.Column("rows_3d", sa.Integer(), nullable=False),
        sa.Column("added", sa.Integer(), nullable=False),
        sa.Column("removed", sa.Integer(), nullable=False),
        sa.Column("left_out", sa.Integer(), nullable=False),
        sa.Column("published", sa.Boolean(), nullable=False),
        sa.Column("refusals", sa.JSON(), nullable=False),
        sa.Column("uses_id", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_conv_versions")),
    )
    op.create_table(
        "conv_changes",
        sa.Column("version_id", sa.Text(), nullable=False),
        sa.Column("shape_id", sa.Text(), nullable=False),
        sa.Column("change", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["shape_id"], ["conv_shapes.id"], name=op.f("fk_conv_changes_shape_id")),
        sa.ForeignKeyConstraint(
            ["version_id"], ["conv_versions.id"], name=op.f("fk_conv_changes_version_id")
        ),
        sa.PrimaryKeyConstraint("version_id", "shape_id", name=op.f("pk_conv_changes")),
    )
    op.create_table(
        "conv_uses",
        sa.Column("uses_id", sa.Text(), nullable=False),
        sa.Column("shape_id", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("precision", sa.Text(), nullable=False),
        sa.Column("direction", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["shape_id"], ["conv_shapes.id"], name=op.f("fk_conv_uses_shape_id")),
        sa.PrimaryKeyConstraint(
            "uses_id", "shape_id", "model", "precision", "direction", name=op.f("pk_conv_uses")
        ),
    )
