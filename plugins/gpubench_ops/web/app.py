"""The dashboard's FastAPI app. Everything is a route, since a mounted folder would bypass the login."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, Response
from starlette.exceptions import HTTPException

from gpubench_ops.discovery import modules_of
from gpubench_ops.errors import InputError, TemporaryError
from gpubench_ops.web.guards import HEADERS, check_request
from gpubench_ops.web.rendering import render
from gpubench_ops.web.sources import Sources
from gpubench_ops.web.visit import Visitor, root_of


def create_app(admit: Callable[..., Visitor]) -> FastAPI:
    """`admit` is a FastAPI dependency that names the visitor, or raises 401 or 403."""

    def guard(request: Request, visitor: Annotated[Visitor, Depends(admit)]) -> None:
        check_request(request, may_edit=visitor.may_edit)
        request.state.gpubench_visitor = visitor

    app = FastAPI(openapi_url=None, dependencies=[Depends(guard)])
    app.state.sources = Sources()
    for module in modules_of("gpubench_ops.web.routes"):
        app.include_router(module.router)
    for kind in (HTTPException, RequestValidationError, InputError, TemporaryError):
        app.add_exception_handler(kind, _explain)
    app.middleware("http")(_add_headers)
    return app


async def _add_headers(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await answer(request)
    for name, value in HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, message = 400, "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    else:
        status, message = 400 if isinstance(error, InputError) else 503, str(error)
    return HTMLResponse(render("error.html", root=root_of(request), status=status, message=message), status)
