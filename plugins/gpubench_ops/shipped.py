"""Where the top-level `dags/` and `include/` folders are, in a checkout and in a wheel alike."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parents[1]

DAGS = _ROOT / "dags"
INCLUDE = _ROOT / "include"
