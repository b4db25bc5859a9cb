"""Puts a task into the TaskGroups that its id names: `HOST.GPU.gdn` is `gdn`, in GPU, in HOST."""

from typing import Any

from airflow.sdk import DAG, TaskGroup

# A group cannot have the id of a task beside it, so a host or GPU with one of these names gets none.
_TASK_NAMES = {
    *("plan", "build", "build_jobs", "release", "quality_check", "outcome"),
    *("driver_verdict", "detect", "deliver"),
}


def grouped(dag: DAG, task_id: str) -> dict[str, Any]:
    """Returns an operator's arguments. A group's id holds no dot, so a name with dots is a group for each part."""
    group, parts = dag.task_group, task_id.split(".")
    while len(parts) > 1 and parts[0] and parts[0] not in _TASK_NAMES:
        name = parts.pop(0)
        known = group.children.get(group.child_id(name))  # type: ignore[no-untyped-call]
        group = known if isinstance(known, TaskGroup) else TaskGroup(name, parent_group=group, dag=dag)
    return {"task_id": ".".join(parts), "task_group": group}
