"""The stylesheet, our script and the chart library."""

from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse, Response

from gpubench_ops.web.rendering import STATIC
from gpubench_ops.web.visit import found

router = APIRouter()


@router.get("/assets/plotly.min.js")
def chart_library() -> Response:
    package = find_spec("plotly")
    origin = found(package.origin if package else None, "Charts need the Python package plotly.")
    path = Path(origin).parent / "package_data" / "plotly.min.js"
    return FileResponse(path, headers={"Cache-Control": "private, max-age=86400"})


@router.get("/assets/{name}")
def asset(name: str) -> Response:
    return FileResponse(
        found({path.name: path for path in STATIC.iterdir()}.get(name), "There is no such file.")
    )
