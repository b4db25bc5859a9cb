"""The dashboard behind Airflow's login. Only the API server, at its first request, pays for the imports."""

from functools import cached_property
from typing import TYPE_CHECKING

from gpubench_ops.airflow.names import NIGHTLY_DAG

if TYPE_CHECKING:
    from fastapi import FastAPI
    from starlette.types import Receive, Scope, Send


class Dashboard:
    async def __call__(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        from anyio import to_thread

        # Importing takes seconds, and running tasks send their heartbeats through this event loop.
        app = await to_thread.run_sync(lambda: self.app)
        await app(scope, receive, send)

    @cached_property
    def app(self) -> "FastAPI":
        from airflow.api_fastapi.auth.managers.models.resource_details import AccessView
        from airflow.api_fastapi.core_api.security import (
            GetUserDep,
            requires_access_dag,
            requires_access_view,
        )
        from fastapi import HTTPException, Request

        from gpubench_ops.airflow.hook import use_connections
        from gpubench_ops.web.app import create_app
        from gpubench_ops.web.visit import Visitor

        def admit(request: Request, user: GetUserDep) -> Visitor:
            requires_access_view(AccessView.WEBSITE)(request, user)
            try:
                requires_access_dag("PUT", param_dag_id=NIGHTLY_DAG)(request, user)
            except HTTPException:
                return Visitor(user.get_name(), may_edit=False)
            return Visitor(user.get_name(), may_edit=True)

        use_connections()
        return create_app(admit)
