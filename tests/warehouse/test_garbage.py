import os
import subprocess
import sys

from gpubench_ops.warehouse import open_warehouse
from tests import made

# Closes sessions whose rows are garbage, with the collector set to run at one moment after another.
CLOSING = """
import gc
from sqlalchemy import inspect, select
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.tables.results import ResultRow

warehouse = open_warehouse()
for moment in range(10, 300, 30):
    gc.disable()
    with warehouse.reading() as session:
        cycle = [*session.scalars(select(ResultRow))]
        inspect(cycle[0]).extra = None  # uses up the names that states share, as a long-lived process does
        cycle.append(cycle)
        del cycle
        spare = [{} for _ in range(100)]  # a dict from the free list would not start the collector
        gc.set_threshold(gc.get_count()[0] + moment)
        gc.enable()
    gc.collect(0)
print("closed")
"""


def test_a_session_survives_a_collection_while_it_closes():
    warehouse = open_warehouse()
    made.store(warehouse, [made.result(made.job(model=f"m{n}"), [100]) for n in range(300)])
    environment = os.environ | {"PYTHONMALLOC": "debug"}
    ended = subprocess.run([sys.executable, "-c", CLOSING], env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "closed\n"), ended.stderr
