import os

import pytest


def missing(what):
    """CI installs every real part, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("GPUBENCH_TEST_REQUIRE_ALL") else pytest.skip)(f"needs {what}")
