import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.needs import missing

pytest_plugins = ["tests.warehouse_fixtures", "tests.listeners", "tests.airflow_fixtures"]

REPOSITORY = Path(__file__).resolve().parents[1]
SHARED_DATA = REPOSITORY.parent / "shared" / "data"

# `make test` leaves out the tests that have one of these markers, and `make test-all` adds them.
SLOW_MARKERS = ("airflow", "containers", "jobs", "llama", "postgresql")
# The fixtures and parameters that give a test a marker.
MARKERS_BY_USE = {
    "containers": {"busybox_image"},
    "jobs": {"gdn_model", "lab", "machine", "project"},
    "llama": {"llama_builds"},
    "postgresql": {"postgres", "postgresql"},
}
# These take 20 to 50 CPU seconds each.
SLOW_TESTS = {
    "test_creep_adds_up_under_a_driver_that_changes_every_night",
    "test_small_mode_and_then_a_failure",
}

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
    """Folders of real llama.cpp programs: three conda-forge builds, current source, and a tree of 2024."""
    root = Path(os.environ.get("GPUBENCH_TEST_LLAMA", REPOSITORY / ".test-llama"))
    builds = {name: root.resolve() / name / "bin" for name in ("5649", "7423", "9222", "current", "2024")}
    if not all((folder / "llama-bench").exists() for folder in builds.values()):
        missing("real llama.cpp builds (make test-tools)")
    return builds


@pytest.fixture(scope="session")
def trained_model(llama_builds):
    path = llama_builds["current"].parents[1] / "smollm2-135m-q8_0.gguf"
    if not path.exists():
        missing("a trained model (make test-tools)")
    return path


@pytest.fixture(scope="session")
def gdn_model(tmp_path_factory):
    from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model

    path = tmp_path_factory.mktemp("models") / "gdn-tiny.gguf"
    write_gdn_model("tiny", path)
    return path


def pytest_collection_modifyitems(items):
    """Starts with the files that take minutes, so that neither worker is left alone with one at the end."""
    long = {
        item.path for item in items if any(map(item.get_closest_marker, ("airflow", "containers", "llama")))
    }
    items.sort(key=lambda item: item.path not in long)


def pytest_collection_finish():
    """The modules that the tests import hold millions of objects, which each full collection would visit."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_itemcollected(item):
    """Marks a test by the real parts that it uses, and as `slow` if `make test` should leave it out."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    # A fixture that runs on each database in turn asks for its server only once the test has started.
    used = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
    for marker, names in MARKERS_BY_USE.items():
        if used & names:
            item.add_marker(marker)
    if item.originalname in SLOW_TESTS or any(map(item.get_closest_marker, SLOW_MARKERS)):
        item.add_marker("slow")
