"""A real llama-server in an image like upstream's `server`, on real podman, with a network of its own."""

import os

import psutil
import pytest

from gpubench_ops.records import Place, Status
from gpubench_ops.runner.measuring import measure
from tests import container_fixtures as containers
from tests.container_fixtures import busybox_image, engine  # noqa: F401
from tests.llama_jobs import job_for
from tests.official_image import IMAGE, import_official_image

pytestmark = [pytest.mark.containers, pytest.mark.llama]

OWN_NETWORK = ("--network", "none")


@pytest.fixture(scope="module")
def image(llama_builds, engine, busybox_image):  # noqa: F811
    import_official_image(engine / "official", llama_builds["current"], ["llama-server"], engine / "busybox")
    return IMAGE


@pytest.fixture
def serve(gdn_model, tmp_path, monkeypatch):
    # Longer than a socket's path may be, and llama-server would split it at the comma.
    monkeypatch.setenv("GPUBENCH_HOME", str(tmp_path / ("long, " * 20) / "home"))

    def run(**place):
        job = job_for("server", "/app", gdn_model, prompt=8, first_turns=(32,), threads=1, timeout_s=120)
        points = tuple(point for point in job.points if point.metric == "cache_reuse_pct")
        environment = job.environment.replace(place=Place(**place))
        result = measure(job.replace(environment=environment, points=points), tmp_path / "out")
        assert not [
            p for p in psutil.process_iter(["cmdline"]) if str(gdn_model) in (p.info["cmdline"] or ())
        ]
        return result

    return run


def started(image, *folders, options=()):
    volumes = [word for folder in folders for word in ("-v", f"{folder}:{folder}")]
    return containers.run("podman", "run", "-d", *OWN_NETWORK, *volumes, *options, image, "sleep", "600")


def assert_measured(result):
    assert result.status is Status.OK, result.detail
    assert result.measurements[0].value > 0


def test_in_a_fresh_container(serve, image):
    assert_measured(serve(kind="podman", image=image, options=OWN_NETWORK))


def test_behind_a_prefix_that_enters_a_container(serve, image, gdn_model, tmp_path):
    container = started(image, gdn_model.parent, tmp_path)
    assert_measured(serve(kind="prefix", prefix=("podman", "exec", container)))


def test_a_container_without_the_state_folder_says_so(serve, image, gdn_model):
    result = serve(kind="podman", container=started(image, gdn_model.parent))
    assert (result.status, "mount $GPUBENCH_HOME" in result.detail) == (Status.ENVIRONMENT_ERROR, True)


def test_when_the_socket_is_another_users(request):
    """As under `docker exec`: the container's root is not the caller, who may not open what it makes."""
    if not os.geteuid():
        report = containers.pytest_as_an_ordinary_user(f"{__file__}::{request.node.name}")
        assert "1 passed" in report
        return
    serve, image, model, home = map(request.getfixturevalue, ("serve", "image", "gdn_model", "tmp_path"))
    container = started(image, model.parent, home, options=("--userns", "keep-id", "--user", "0"))
    assert_measured(serve(kind="podman", container=container))
