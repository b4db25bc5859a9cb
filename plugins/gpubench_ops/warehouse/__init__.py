"""The results database: tables, migrations, loading and queries."""

from gpubench_ops.warehouse.connection import Warehouse, WarehouseUnavailable
from gpubench_ops.warehouse.opening import open_warehouse

__all__ = ["Warehouse", "WarehouseUnavailable", "open_warehouse"]
