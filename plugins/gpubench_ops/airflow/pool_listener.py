"""Makes the pools when a scheduler starts. A task in a missing pool would wait for ever, in silence."""

import logging

from airflow.listeners import hookimpl

log = logging.getLogger(__name__)


@hookimpl
def on_starting(component: object) -> None:
    if type(component).__name__ != "Job":  # a task has no access to Airflow's database
        return
    from airflow.models.pool import Pool

    from gpubench_ops.airflow.names import pools
    from gpubench_ops.config import load_config

    try:
        for name, description in pools(load_config()).items():
            if Pool.get_pool(name) is None:
                Pool.create_or_update_pool(name, slots=1, description=description, include_deferred=False)
    except Exception as error:  # whatever is wrong with gpubench must not keep Airflow from starting
        log.warning("gpubench made no pools: %s", error)
