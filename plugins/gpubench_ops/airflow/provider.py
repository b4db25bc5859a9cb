"""What Airflow lists under Providers. It is read before Airflow is set up, so it imports nothing."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "gpubench-ops",
        "name": "gpubench",
        "description": "Nightly GPU benchmarking, with alerts that name the commit or driver at fault.",
        "connection-types": [
            {
                "connection-type": "gpubench",
                "hook-class-name": "gpubench_ops.airflow.hook.GpubenchHook",
                "hook-name": "gpubench",
                # The password is the one field that Airflow both encrypts and masks.
                "ui-field-behaviour": {
                    "hidden-fields": ["host", "schema", "login", "port", "extra"],
                    "relabeling": {"password": "URL"},
                    "placeholders": {"password": "An alert route's, a heartbeat's or the warehouse's"},
                },
            }
        ],
        "extra-links": ["gpubench_ops.airflow.links.ResultLink", "gpubench_ops.airflow.links.VerdictLink"],
    }
