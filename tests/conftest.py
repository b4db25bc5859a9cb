import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.needs import missing

pytest_plugins = ["tests.warehouse_fixtures", "tests.listeners", "tests.airflow_fixtures"]

REPOSITORY = Path(__file__).resolve().parents[1]
SHARED_DATA = REPOSITORY.parent / "shared" / "data"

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


@pytest.fixture(scope="session")
def llama_builds():
    """Folders of real llama.cpp programs: three conda-forge builds, and current source."""
    root = Path(os.environ.get("GPUBENCH_TEST_LLAMA", REPOSITORY / ".test-llama"))
    builds = {name: root.resolve() / name / "bin" for name in ("5649", "7423", "9222", "current")}
    if not all((folder / "llama-bench").exists() for folder in builds.values()):
        missing("real llama.cpp builds (make test-tools)")
    return builds


@pytest.fixture(scope="session")
def gdn_model(tmp_path_factory):
    from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model

    path = tmp_path_factory.mktemp("models") / "gdn-tiny.gguf"
    write_gdn_model("tiny", path)
    return path
