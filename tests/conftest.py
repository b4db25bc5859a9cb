import os
from pathlib import Path

import pytest
from hypothesis import settings

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("../shared/data, which holds other people's logs, is absent")
    return SHARED_DATA


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test gets its own state folder and locks."""
    for name in [name for name in os.environ if name.startswith("GPUBENCH_")]:
        if not name.startswith("GPUBENCH_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GPUBENCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GPUBENCH_LOCK_DIR", str(tmp_path / "locks"))
    return tmp_path / "home"
