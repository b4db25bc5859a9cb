import os
import shutil
from pathlib import Path

import pytest


def missing(what):
    """CI installs every real part, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("GPUBENCH_TEST_REQUIRE_ALL") else pytest.skip)(f"needs {what}")


def tool(name):
    """A program that tests/tools.py or .ci/run installs, or else the one on the PATH."""
    root = Path(os.environ.get("GPUBENCH_TEST_LLAMA", Path(__file__).parents[1] / ".test-llama")).resolve()
    return shutil.which(name, path=f"{root / name / 'bin'}:{os.environ['PATH']}") or missing(name)
