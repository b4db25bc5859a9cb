"""What can be checked of the deployment files without a container engine or a running systemd."""

import re
import shutil
import subprocess
import tomllib
from importlib.metadata import distribution

import pytest
from cryptography.fernet import Fernet
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deployment.plain_compose import (
    REPOSITORY,
    SYSTEMD,
    assignments,
    compose,
    copy_project,
    make_env,
    read_services,
)
from tests.needs import missing

PYPROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
RUNTIME = [
    *PYPROJECT["project"]["dependencies"],
    *(r for extra in PYPROJECT["project"]["optional-dependencies"].values() for r in extra),
]


def pins_in(name):
    lines = [line for line in (REPOSITORY / name).read_text().splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w.-]+==[\w.!]+( ; .+)?", line) for line in lines), (
        "only exact pins, and no index"
    )
    pins = [pin for pin in map(Requirement, lines) if not pin.marker or pin.marker.evaluate()]
    return {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in pins}


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("requirements.txt", RUNTIME), ("requirements-dev.txt", PYPROJECT["dependency-groups"]["dev"])],
)
def test_the_pins_are_what_pyproject_needs_and_no_more(name, wanted):
    pins, reached, todo = pins_in(name), set(), list(map(Requirement, wanted))
    while todo:
        need = todo.pop()
        package = canonicalize_name(need.name)
        assert package in pins and need.specifier.contains(pins[package]), f"{need}: run `make requirements`"
        for extra in {"", *need.extras} - {extra for known, extra in reached if known == package}:
            reached.add((package, extra))
            own = map(Requirement, distribution(package).requires or ())
            todo += [
                further for further in own if not further.marker or further.marker.evaluate({"extra": extra})
            ]
    assert pins.keys() == {package for package, _ in reached}


def test_the_two_lists_agree():
    runtime, dev = pins_in("requirements.txt"), pins_in("requirements-dev.txt")
    assert runtime | dev == dev | runtime


@pytest.fixture
def project(tmp_path):
    copy_project(tmp_path)
    return tmp_path


def test_compose_refuses_to_start_without_secrets(project):
    done = compose(project, "config", "--quiet")
    assert done.returncode and "make-env.sh" in done.stderr


def test_secrets_are_private_random_and_never_replaced(project):
    shown = make_env(project).stdout
    first = assignments((project / ".env").read_text())
    assert (project / ".env").stat().st_mode & 0o777 == 0o600
    Fernet(first["FERNET_KEY"])
    assert make_env(project).returncode == 0
    assert assignments((project / ".env").read_text()) == first
    (project / ".env").unlink()
    make_env(project)
    second = assignments((project / ".env").read_text())
    for name in (name for name in first if not name.endswith("_GID")):
        assert len(first[name]) >= 32 and first[name] != second[name] and first[name] not in shown


def test_the_compose_file_is_valid_and_keeps_to_itself(project):
    make_env(project)
    services, secrets = read_services(project), assignments((project / ".env").read_text())
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["init"]
    stages = re.findall(r"^FROM .* AS (\w+)", (REPOSITORY / "Dockerfile").read_text(), re.MULTILINE)
    assert {service["build"]["target"] for service in services.values() if "build" in service} <= set(stages)
    by_default = compose(project, "config", "--services").stdout.split()
    for worker in ("worker-nvidia", "worker-amd"):
        assert worker not in by_default
        assert {
            name for name, value in secrets.items() if len(value) > 9 and value in str(services[worker])
        } == {
            "JWT_SECRET",
            "WAREHOUSE_PASSWORD",
        }


def test_every_bind_mount_can_be_read_under_selinux(project):
    make_env(project)
    mounts = [
        (mount, "label=disable" in service.get("security_opt", ()))
        for service in read_services(project).values()
        for mount in service["volumes"]
        if mount["type"] == "bind"
    ]
    for mount, is_unconfined in mounts:
        options = mount.get("bind", {})
        # Docker's mount API has no labels, and Compose uses it for a path that it must not create.
        is_labelled = options.get("selinux") == "z" and options.get("create_host_path") is not False
        assert is_labelled or is_unconfined, mount
    relabelled = {mount["source"] for mount, _ in mounts if "selinux" in mount.get("bind", {})}
    assert relabelled == {str(project / "config"), str(project / "include/compose/warehouse.sql")}


def test_systemd_finds_no_fault_in_the_units():
    if not shutil.which("systemd-analyze"):
        missing("systemd-analyze")
    units = sorted(SYSTEMD.glob("*.service"))
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert len(units) == 2
    assert (done.returncode, [line for line in done.stderr.splitlines() if "gpubench" in line]) == (0, [])
