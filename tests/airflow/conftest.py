import os
import tempfile

from tests.fake_machine import machine as machine

# Importing Airflow writes into its home, which must not be the developer's own.
_AIRFLOW_HOME = tempfile.TemporaryDirectory(prefix="gpubench-airflow-")
os.environ["AIRFLOW_HOME"] = _AIRFLOW_HOME.name
