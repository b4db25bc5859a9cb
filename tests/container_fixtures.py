"""Real containers, in private storage, from images that are made here with no registry."""

import os
import pwd
import shutil
import signal
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from gpubench_ops.records import Place, content_id
from tests.host.watching import eventually
from tests.needs import missing

BUSYBOX_IMAGE = "localhost/gpubench-test-busybox"
DEBIAN_IMAGE = "localhost/gpubench-test-debian"
# What toolbox needs, what distrobox would install at its first start, and what builds and runs llama.cpp.
_PACKAGES = "libcap2-bin,sudo,mount,passwd,pinentry-curses,wget,curl,less,bc,time,lsof,g++,make,cmake"
_REPOSITORY = Path(__file__).resolve().parents[1]
_CACHE = Path(os.environ.get("GPUBENCH_TEST_LLAMA", _REPOSITORY / ".test-llama"))
_UNUSED = (
    "./usr/share/doc",
    "./usr/share/locale",
    "./usr/share/man",
    "./var/cache/apt",
    "./var/lib/apt/lists",
)
_CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
netns = "host"
[engine]
runtime = "runc"  # crun refuses hybrid cgroups
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "{root}/tmp"
"""
_STORAGE_CONF = (
    '[storage]\ndriver = "{driver}"\ngraphroot = "{root}/{driver}"\nrunroot = "{root}/run-{driver}"\n'
)


def run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stdout[-8000:]}{done.stderr[-2000:]}"
    return done.stdout.strip()


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(program)


def _mounts_under(folder):
    points = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
    return [point for point in reversed(points) if Path(point).is_relative_to(folder)]


@contextmanager
def _scratch_folder(**where):
    """Removing a folder that still has a mount in it would remove what is mounted."""
    folder = Path(tempfile.mkdtemp(**where)).resolve()
    try:
        yield folder
    finally:
        for point in _mounts_under(folder):
            subprocess.run(["umount", "--lazy", point], capture_output=True)
        assert not _mounts_under(folder)
        shutil.rmtree(folder)


def _wait_for_clean_ups(root):
    """When a container ends, conmon starts one more podman, which mounts the storage again."""

    def left():
        lines = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
        return any("cleanup" in line and str(root) in " ".join(line) for line in lines)

    eventually(lambda: not left(), 30)


def debian_archive():
    archive = _CACHE / f"debian-{content_id(_PACKAGES)[:8]}.tar"
    if not archive.exists():
        need("debootstrap")
        if os.geteuid():
            missing("root, once, to make the Debian image")
        _CACHE.mkdir(exist_ok=True)
        with _scratch_folder(dir=_CACHE) as scratch:
            root, draft = f"{scratch}/root", f"{scratch}/root.tar"
            run("debootstrap", "--variant=minbase", f"--include={_PACKAGES}", "bookworm", root)
            run("tar", "-C", root, *(f"--exclude={folder}/*" for folder in _UNUSED), "-cf", draft, ".")
            Path(draft).rename(archive)
    return archive


@contextmanager
def private_engine():
    """Points podman at a storage of its own for the block, and removes all of it afterwards."""
    need("podman", "runc")
    # Short, since sockets are made under it.
    with _scratch_folder(prefix="gb-") as root, pytest.MonkeyPatch.context() as patch:
        Path(root, "containers.conf").write_text(_CONTAINERS_CONF.format(root=root))
        patch.setenv("CONTAINERS_CONF", f"{root}/containers.conf")
        patch.setenv("CONTAINERS_STORAGE_CONF", f"{root}/storage.conf")
        (root / "home").mkdir()  # toolbox and distrobox mount it, and write to it
        patch.setenv("HOME", f"{root}/home")
        patch.setenv("SHELL", "/bin/bash")
        patch.setenv("USER", pwd.getpwuid(os.getuid()).pw_name)
        # Rootless podman goes by these, whatever storage.conf says.
        for name in ("XDG_DATA_HOME", "XDG_CONFIG_HOME", "CONTAINER_HOST", "CONTAINER_CONNECTION"):
            patch.delenv(name, raising=False)
        (root / "run").mkdir(mode=0o700)
        patch.setenv("XDG_RUNTIME_DIR", f"{root}/run")
        for driver in ("overlay", "vfs"):
            Path(root, "storage.conf").write_text(_STORAGE_CONF.format(root=root, driver=driver))
            info = ["podman", "info", "--format", "{{.Store.GraphRoot}}"]
            if storage := subprocess.run(info, capture_output=True, text=True).stdout.strip():
                break
        if not Path(storage).is_relative_to(root):
            missing("a podman that works in a private storage")
        try:
            yield root
        finally:
            subprocess.run(["podman", "rm", "--all", "--force", "--time", "0"], capture_output=True)
            _wait_for_clean_ups(root)
            if os.geteuid():
                remove = ["podman", "unshare", "rm", "-rf", "--one-file-system"]  # its files have other uids
                subprocess.run([*remove, *Path(storage).glob("*/*")], capture_output=True)
                for pause in root.rglob("pause.pid"):  # it keeps the user namespace
                    os.kill(int(pause.read_text()), signal.SIGKILL)


@pytest.fixture(scope="module")
def engine():
    with private_engine() as root:
        yield root


@pytest.fixture(scope="module")
def busybox_image(engine):
    need("busybox")
    root = engine / "busybox"
    (root / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for name in set(run("busybox", "--list").split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    with tarfile.open(engine / "busybox.tar", "w") as archive:
        archive.add(root, ".")
    run("podman", "import", str(engine / "busybox.tar"), BUSYBOX_IMAGE)
    if subprocess.run(["podman", "run", "--rm", BUSYBOX_IMAGE, "true"], capture_output=True).returncode:
        missing("a static busybox, and a machine that may start containers")
    return BUSYBOX_IMAGE


@pytest.fixture(scope="module")
def debian_image(busybox_image):
    label = "LABEL com.github.containers.toolbox=true"
    run("podman", "import", "--change", label, str(debian_archive()), DEBIAN_IMAGE)
    return DEBIAN_IMAGE


@pytest.fixture(scope="module")
def podman_container(busybox_image):
    """Stopped, as after a reboot."""
    run("podman", "create", "--name", "plain", busybox_image, "sleep", "86400")
    return Place(kind="podman", container="plain")


@pytest.fixture(scope="module")
def podman_image(busybox_image):
    return Place(kind="podman", image=busybox_image)


@pytest.fixture(scope="module")
def prefix(busybox_image):
    run("podman", "run", "--detach", "--name", "behind-prefix", busybox_image, "sleep", "86400")
    return Place(kind="prefix", prefix=("podman", "exec", "behind-prefix"))


@pytest.fixture(scope="module")
def toolbox(engine, debian_image):
    need("toolbox", "dbus-daemon")
    address = f"unix:path={engine}/bus"  # toolbox wants a system bus to mount, and never calls it
    daemon = ["dbus-daemon", "--session", "--nofork", "--print-address", f"--address={address}"]
    with (
        subprocess.Popen(daemon, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as bus,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            bus.stdout.readline()
            patch.setenv("DBUS_SYSTEM_BUS_ADDRESS", address)
            run("toolbox", "create", "--image", debian_image, "llama-toolbox")
            yield Place(kind="toolbox", container="llama-toolbox")
        finally:
            bus.terminate()


@pytest.fixture(scope="module")
def distrobox(debian_image):
    need("distrobox")
    if not os.geteuid():
        pytest.skip("distrobox refuses root; this runs in test_as_an_ordinary_user")
    run("distrobox", "create", "--yes", "--no-entry", "--image", debian_image, "--name", "llama-distrobox")
    return Place(kind="distrobox", container="llama-distrobox")


def pytest_as_an_ordinary_user(*arguments):
    """For root to call. The account exists only in a mount namespace that ends with the run."""
    need("unshare", "setpriv", "newuidmap")
    debian_archive()
    uid = 54321
    with _scratch_folder(prefix="gb-") as folder:
        entries = {
            "passwd": f"tester:x:{uid}:{uid}::{folder}:/bin/bash",
            "group": f"tester:x:{uid}:",
            **dict.fromkeys(("subuid", "subgid"), "tester:5000000:65536"),
        }
        for name, entry in entries.items():
            (folder / name).write_text(f"{Path('/etc', name).read_text()}{entry}\n")
        os.chown(folder, uid, uid)
        bind = f'for name in {" ".join(entries)}; do mount --bind "$0/$name" "/etc/$name" || exit; done; exec "$@"'
        packages = os.pathsep.join([f"{_REPOSITORY}/plugins", sysconfig.get_path("purelib")])
        variables = {"HOME": folder, "XDG_RUNTIME_DIR": folder, "TMPDIR": folder, "PYTHONPATH": packages}
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "env", "-C", str(folder)]
        become += [f"{name}={value}" for name, value in variables.items()]
        # This Python may lie in root's home.
        pythons = (sys.executable, f"/usr/bin/python{sysconfig.get_python_version()}")
        tests = ("-c", f"open({__file__!r}); import pytest")
        usable = [
            p for p in pythons if not subprocess.run([*become, p, *tests], capture_output=True).returncode
        ]
        if not usable:
            pytest.skip("an ordinary user cannot read this checkout, or this Python")
        inner = [usable[0], "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
        return run("unshare", "--mount", "sh", "-c", bind, str(folder), *become, *inner)
