"""Alembic's entry point. The connection comes from `open_warehouse` or from `draft`."""

from alembic import context

from gpubench_ops.warehouse.migrations.draft import VERSION_TABLE, all_tables, render_type

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=all_tables(),
    version_table=VERSION_TABLE,
    render_item=render_type,
)
with context.begin_transaction():
    context.run_migrations()
