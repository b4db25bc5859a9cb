"""Every kind of place, on real containers. Docker has no test: it shares podman's code.

They need root once, and the Debian packages that .ci/run installs.
"""

import json
import os
import subprocess
import sys

import pytest

from gpubench_ops.errors import JobFailed
from gpubench_ops.host import locks
from gpubench_ops.host.family import Family
from gpubench_ops.host.gpus import amdgpu
from gpubench_ops.host.launchers import launcher_for
from gpubench_ops.host.supervisor import supervise
from gpubench_ops.llama import kept
from gpubench_ops.llama.build.builder import Builder
from gpubench_ops.llama.build.source import resolve
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.records import Environment, Place, Recipe, Source, Status
from tests import container_fixtures as containers
from tests.container_fixtures import (  # noqa: F401
    busybox_image,
    debian_image,
    distrobox,
    engine,
    podman_container,
    podman_image,
    prefix,
    toolbox,
)
from tests.host.watching import HOST, Sleep, eventually, killed_holder, run
from tests.llama.tiny_source import write_tree

pytestmark = pytest.mark.containers

CONTAINERS = ["podman_container", "podman_image", "toolbox", "distrobox", "prefix"]
AWKWARD = [
    "two words",
    "",
    "it's",
    '"quoted"',
    "$HOME `id` $(id)",
    "back\\slash",
    "*",
    "a;b\nc",
    "--help",
    "é",
]


@pytest.fixture
def place(request):
    return HOST if request.param == "host" else request.getfixturevalue(request.param)


def everywhere(*kinds):
    return pytest.mark.parametrize("place", kinds or CONTAINERS, indirect=True)


def running_containers():
    return set(containers.run("podman", "ps", "--format", "{{.ID}} {{.StartedAt}}").splitlines())


@everywhere("host", *CONTAINERS)
def test_arguments_variables_and_exit_code_arrive_unchanged(place):
    value = " ".join(AWKWARD)
    script = 'cat; printf "[%s]" "$OWN" "$SHARED" "$@"; exit 3'
    place = place.replace(variables={"SHARED": value, "OWN": "overridden"})
    finished = run(["sh", "-c", script, "sh", *AWKWARD], place=place, variables={"OWN": value})
    assert finished.stdout == "".join(f"[{word}]" for word in [value, value, *AWKWARD])
    assert finished.run.exit_code == 3


@everywhere("podman_image", "toolbox", "distrobox")
def test_files_outside_home_are_read_and_written(place, tmp_path):
    models = write_tree(tmp_path / "my models: 7B", {"a.gguf": "weights", "a.shard": "more"})
    links = tmp_path / "links"
    links.mkdir()
    (links / "a.gguf").symlink_to(models / "a.gguf")
    script = 'cat "$1" "${2%.gguf}.shard" > written'
    assert run(["sh", "-c", script, "sh", links / "a.gguf", models / "a.gguf"], place=place, cwd=links).ok
    assert (links / "written").read_text() == "weightsmore"


@everywhere("podman_container", "podman_image", "toolbox", "distrobox")
def test_the_digest_is_the_images(place):
    image = containers.BUSYBOX_IMAGE if place.kind == "podman" else containers.DEBIAN_IMAGE
    listed = containers.run("podman", "images", "--no-trunc", "--quiet", image)
    assert launcher_for(place).prepare() == listed


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize(
    "fields", [{"kind": "toolbox", "container": "typo"}, {"kind": "podman", "image": "typo"}]
)
def test_a_missing_container_or_image_is_named(fields):
    with pytest.raises(JobFailed, match="typo") as raised:
        run("true", place=Place(**fields))
    assert raised.value.status is Status.ENVIRONMENT_ERROR


@everywhere()
def test_a_timeout_ends_the_processes_inside_and_not_the_container(place):
    launcher_for(place).prepare()
    before, daemon, child = running_containers(), Sleep(), Sleep()

    def wait_for_both():
        eventually(lambda: daemon.running() and child.running())

    script = f"trap '' TERM; (setsid {daemon} &); (env -i {child} &); sleep 200"
    assert run(script, place=place, timeout_s=1.2, check_in=wait_for_both).run.status is Status.TIMEOUT
    assert not daemon.running() + child.running()
    assert running_containers() == before


@everywhere()
def test_a_new_holder_ends_what_a_killed_one_left_inside(place):
    launcher_for(place).prepare()
    before, sleep = running_containers(), Sleep()
    with killed_holder(f"trap '' TERM; {sleep}", sleep, place), locks.hold([], whole_host=True, place=HOST):
        assert not sleep.running()
    assert running_containers() == before


@everywhere("podman_container", "podman_image", "toolbox")
def test_processes_that_the_host_cannot_see_are_ended_from_inside(place, monkeypatch):
    sleep = Sleep()
    with killed_holder(str(sleep), sleep, place):
        monkeypatch.setattr(Family, "members", lambda self: set())
        with locks.hold([], whole_host=True, place=HOST):
            eventually(lambda: not sleep.running(), 10)


@everywhere()
def test_memory_is_attributed_to_the_process_inside(place, tmp_path):
    ours, stranger = Sleep(), Sleep()
    write_tree(tmp_path / "sys/class/drm/card0/device", {"uevent": "DRIVER=amdgpu\nPCI_SLOT_NAME=simulated"})
    (gpu,) = amdgpu.find(tmp_path)
    with subprocess.Popen(str(stranger).split()) as other:
        gpu.processes = lambda: {other.pid: 50, **dict.fromkeys(ours.running(), 700)}
        script = f"{ours} & dd if=/dev/zero bs=150M count=1 | sleep 1.5"
        try:
            seen = run(script, place=place, gpu=gpu).run.telemetry
        finally:
            other.kill()
    assert 150 <= seen.peak_ram_mib < 160
    assert (seen.peak_vram_mib, seen.other_processes) == (700, (f"sleep (pid {other.pid}), 50 MiB",))


@everywhere("podman_image")
def test_a_copy_is_kept_from_inside_and_runs_without_the_original(place, tmp_path):
    write_tree(tmp_path / "own", {"llama-completion": "#!/bin/sh\necho 'version: 1 (abc1234)'\n"})
    (tmp_path / "own/llama-completion").chmod(0o755)
    environment = Environment(name="image", place=place, bin_dir="/opt/llama")
    installed = place.replace(options=(*place.options, "-v", f"{tmp_path / 'own'}:/opt/llama"))
    with supervise(installed, None, whole_host=True) as supervisor:
        kept.keep(supervisor, LlamaInstall(supervisor, environment, None, circumstances=None), "abc1234")
    with supervise(place, None, whole_host=True) as supervisor:
        today = LlamaInstall(supervisor, environment, None, circumstances=None)
        assert kept.ready_copy(supervisor, today, "abc1234").commit() == "abc1234"


def built(tmp_path, place, build_in=None):
    source = Source(path=write_tree(tmp_path / "tree"))
    environment = Environment(name="e", place=place, recipe=Recipe(source=source, build_in=build_in))
    return Builder(environment, resolve(source), tmp_path / "logs").ensure()


@everywhere("toolbox", "distrobox")
def test_a_build_inside(place, tmp_path):
    build = built(tmp_path, place)
    assert launcher_for(place).prepare()[:19] in build.toolchain
    assert run([build.bin_dir / "llama-bench"], place=place).stdout == "first OFF\n"


@everywhere("podman_image")
def test_a_place_without_a_compiler_says_so(place, tmp_path):
    with pytest.raises(JobFailed, match=r"busybox has no C\+\+ compiler, no cmake.*build_in"):
        built(tmp_path, place)


@everywhere("toolbox")
def test_a_build_in_another_container_runs_here(place, tmp_path):
    build = built(tmp_path, place, build_in=Place(kind="podman", image=containers.DEBIAN_IMAGE))
    assert "/run/host" not in (tmp_path / "logs/configure.log").read_text()
    assert run([build.bin_dir / "llama-bench"], place=place).stdout == "first OFF\n"


@pytest.mark.llama
@everywhere("toolbox")
def test_a_night_with_real_llama_cpp_in_a_toolbox(place, tmp_path, llama_builds, gdn_model):
    bin_dir = launcher_for(place).inside(llama_builds["9222"])
    environment = {"kind": "toolbox", "container": place.container, "bin_dir": bin_dir}
    sizes = {"prompts": [32], "generations": 4, "sweep_prompt": 32, "sweep_ubatches": [512], "samples": 1}
    config = {
        "hosts": {"box": {"models": [str(gdn_model)], "environments": {"boxed": environment}}},
        "suites": {"load_time": {"repeats": 1}, "gdn": {**sizes, "repeats": 1, "threads": 1}},
    }
    (tmp_path / "gpubench.yaml").write_text(json.dumps(config))
    night = json.loads(
        containers.run(
            sys.executable, "-m", "gpubench_ops", "run", "--json", "--config", f"{tmp_path}/gpubench.yaml"
        )
    )
    assert [result["status"] for result in night["results"]] == ["ok", "ok"]
    assert {result["fingerprint"]["image"] for result in night["results"]} == {launcher_for(place).prepare()}
    measured = {m["metric"] for result in night["results"] for m in result["measurements"] if m["value"]}
    assert measured >= {"load_s", "tokens_per_s", "peak_ram_mib"}


def test_as_an_ordinary_user():
    """Rootless is how people run these, and the only way that distrobox runs."""
    if os.geteuid():
        pytest.skip("the tests above ran as one")
    report = containers.pytest_as_an_ordinary_user(
        __file__, "-k", "distrobox or (toolbox and (timeout or memory))"
    )
    assert " passed" in report
    assert "skipped" not in report


@everywhere("host", *CONTAINERS)
def test_a_missing_program_is_never_ok(place):
    assert run(["no-such-program"], place=place).run.status is Status.ENVIRONMENT_ERROR


def test_an_images_shader_cache_outlasts_its_container(podman_image):  # noqa: F811
    script = 'cd "$MESA_SHADER_CACHE_DIR" && ls && touch compiled'
    assert [run(script, place=podman_image).stdout for _ in range(2)] == ["", "compiled\n"]
