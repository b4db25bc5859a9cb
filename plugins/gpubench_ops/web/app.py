"""The dashboard's FastAPI app. Everything is a route, since a mounted folder would bypass the login."""

from collections.abc import Awaitable, Callable
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, Response
from starlette.exceptions import HTTPException

from gpubench_ops.discovery import modules_of
from gpubench_ops.errors import InputError, TemporaryError
from gpubench_ops.web.rendering import render, stylesheet
from gpubench_ops.web.sources import Sources
from gpubench_ops.web.visit import Visitor, root_of

HEADERS = {
    # The chart library writes inline styles.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:;"
        " form-action 'self'; frame-ancestors 'self'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}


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
    # Whoever is not let in cannot fetch the stylesheet either.
    values = {"status": status, "message": message, "own_style": stylesheet()}
    values |= {"here": f"{request.url.path}?{request.url.query}".rstrip("?"), "method": request.method}
    return HTMLResponse(render("error.html", root=root_of(request), **values), status)


def check_request(request: Request, *, may_edit: bool) -> None:
    """Raises unless the request passes what it must besides the login."""
    if any("\0" in text for text in (request.scope["path"], *request.query_params.values())):
        raise HTTPException(400, "The address holds a NUL character.")
    if request.method in ("GET", "HEAD"):
        return
    if not _is_from_own_page(request):
        raise HTTPException(403, "This request did not come from the dashboard's own pages.")
    if not may_edit:
        raise HTTPException(403, "Triage needs the right to edit the nightly DAG.")


def _is_from_own_page(request: Request) -> bool:
    """A SameSite cookie is not enough: another port of the same host counts as the same site."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    if origin := request.headers.get("origin"):  # over plain HTTP, browsers send only this
        return origin.partition("://")[2] == urlsplit(str(request.url)).netloc
    return request.headers.get("authorization", "").lower().startswith("bearer ")  # a script
