"""Add views."""

from gpubench_ops.warehouse.migrations.views import create_views

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    create_views("all_measurements", "all_results", "nightly_history")
