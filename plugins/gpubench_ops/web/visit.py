"""What every route is given: who asks, the warehouse, and ways to answer."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from fastapi import Depends, HTTPException, Path, Query, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response

from gpubench_ops.config import Config
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.web.rendering import render

Thing = TypeVar("Thing")

RowNumber = Annotated[int, Path(ge=0, lt=2**31)]
PageNumber = Annotated[int, Query(ge=1)]
Words = Annotated[str, Query(max_length=500)]


class Visitor(NamedTuple):
    name: str
    may_edit: bool


def root_of(request: Request) -> str:
    return f"{request.scope.get('root_path', '')}/"


@dataclass(frozen=True)
class Visit:
    request: Request
    visitor: Visitor
    warehouse: Warehouse
    config: Config | None

    @property
    def settings(self) -> AlertSettings:
        return self.config.alerts if self.config else AlertSettings()

    def page(self, template: str, status: int = 200, /, **values: Any) -> Response:
        common = {"root": root_of(self.request), "visitor": self.visitor, "this_page": self._this_page}
        return HTMLResponse(render(template, **common, **values), status)

    def redirect(self, *parts: object) -> Response:
        return RedirectResponse(root_of(self.request) + "/".join(quote(str(p), safe="") for p in parts), 303)

    def back_to_form(self) -> Response:
        """Leads from a form's action to its page, for a browser that reloads it or has had to log in again."""
        url = self.request.url
        return RedirectResponse(f"{url.path.rpartition('/')[0]}?{url.query}".rstrip("?"), 303)

    def _this_page(self, **changes: object) -> str:
        kept = [pair for pair in self.request.query_params.multi_items() if pair[0] not in changes]
        return "?" + urlencode([*kept, *changes.items()])


def _visit(request: Request) -> Visit:
    return Visit(request, request.state.gpubench_visitor, *request.app.state.sources.open())


Visiting = Annotated[Visit, Depends(_visit)]


def found(thing: Thing | None, otherwise: str) -> Thing:
    if thing is None:
        raise HTTPException(404, otherwise)
    return thing


def download(content: str | bytes, name: str, media_type: str) -> Response:
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
    return Response(content, media_type=media_type, headers=headers)
