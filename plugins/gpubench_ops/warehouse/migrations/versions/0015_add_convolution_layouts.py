"""Keep the layout in which a model uses a convolution. Earlier uses get the default, as their commands had."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    with op.batch_alter_table("conv_uses") as uses:
        uses.add_column(sa.Column("layout", sa.Text(), nullable=False, server_default=""))
        uses.drop_constraint(op.f("pk_conv_uses"), type_="primary")
        columns = ["uses_id", "shape_id", "model", "precision", "direction", "layout"]
        uses.create_primary_key(op.f("pk_conv_uses"), columns)
