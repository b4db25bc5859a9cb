"""An Airflow DAG to read and copy: gpubench's operators as a pipeline of your own.

It builds llama.cpp, measures the models that you name, and stores the results. These are manual runs: they
show on the dashboard, and stay out of the nightly history and its alerts.
"""

from airflow.sdk import DAG, Param, task
from airflow.sdk.exceptions import AirflowFailException

from gpubench_ops.airflow import BuildOperator, GdnOperator, LoadTimeOperator, QualityCheckOperator

with DAG(
    "gpubench_example",
    description="An example to copy: build, measure and store. Unpause it, and trigger it with a model.",
    doc_md=__doc__,
    schedule=None,
    is_paused_upon_creation=True,
    max_active_runs=1,
    tags=["gpubench", "example"],
    params={
        "model": Param("*", type="string", description="A GGUF file, or a pattern of the config's models."),
        "environment": Param("*", type="string", description="A pattern of the config's environments."),
    },
    # With several hosts, name one and its worker: {"host": "n1", "queue": "n1"}.
    default_args={},
) as dag:
    environments, models = ["{{ params.environment }}"], ["{{ params.model }}"]

    # Skipped where no environment is built from source, so the next task must not need its success.
    build = BuildOperator(task_id="build", environments=environments)

    # Each takes the GPU's lock, so it waits for a night's job. Its result goes to the host's spool.
    load_time = LoadTimeOperator(
        task_id="load_time", environments=environments, models=models, trigger_rule="none_failed"
    )
    speed = GdnOperator(task_id="speed", environments=environments, models=models, trigger_rule="none_failed")

    # Moves the spool through the quality gate into the warehouse. Failures are results too, so it always runs.
    store = QualityCheckOperator(task_id="store", trigger_rule="all_done")

    # A run takes the state of its last task. Without this one, storing a failure would leave it green.
    @task(trigger_rule="none_failed")
    def outcome(problems: list[str]) -> None:
        if problems:
            raise AirflowFailException("\n".join(problems))

    build >> load_time >> speed >> store
    speed >> outcome(store.output)  # type: ignore[arg-type]
