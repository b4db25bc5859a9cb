"""How a command is started in each kind of place. A new kind is a class and a line in KINDS."""

import os
import pwd
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from gpubench_ops.errors import BadEnvironment
from gpubench_ops.home import state_folder
from gpubench_ops.host import shader_caches
from gpubench_ops.host.limit_tag import tagging
from gpubench_ops.records import Place, content_id

_ENGINE_TIMEOUT_S = 60
_FIRST_START_TIMEOUT_S = 900  # distrobox installs packages when it first starts a container
# The shell only changes folder: the command and its arguments stay arguments.
_IN_FOLDER = ("sh", "-c", 'cd "$1" && shift && exec "$@"', "sh")
# `toolbox run` takes 127, "not found", to be about its own command, finds that, and reports success.
_WITHOUT_127 = ("sh", "-c", '"$@"; code=$?; exit $((code == 127 ? 126 : code))', "sh")
_KILL_MARKED = (
    'for file in $(grep -ls "$1" /proc/[0-9]*/environ); do'
    ' pid=${file#/proc/}; kill -9 "${pid%/environ}"; done 2>/dev/null'
)


def ask_engine(*command: str, timeout_s: float = _ENGINE_TIMEOUT_S) -> str:
    """Runs a short container command and returns its output. A failure is an `environment_error`."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except OSError as error:
        raise BadEnvironment(f"{command[0]} cannot be run: {error.strerror}") from error
    except subprocess.TimeoutExpired:
        raise BadEnvironment(f"{command[0]} gave no answer in {timeout_s:g} s") from None
    if done.returncode:
        raise BadEnvironment(
            f"{' '.join(command[: 3 if command[0] in KINDS else 1])}: {done.stderr.strip()[-1000:]}"
        )
    return done.stdout.strip()


class Launcher:
    """Runs commands on the host itself."""

    needs: tuple[str, ...] = ()  # a place of this kind sets exactly one of these keys

    def __init__(self, place: Place) -> None:
        self.place = place
        self.container_id: str | None = None
        self.image_id: str | None = None

    def prepare(self) -> str | None:
        """Makes the place ready, and returns its image's digest if it has one."""
        return None

    def inside(self, path: Path) -> str:
        """Returns the name that a host path has in the place."""
        return str(path.absolute())

    def entry(self, marker: str, mounts: Sequence[Path]) -> list[str]:
        """Returns the words that go before a command to run it in the place."""
        return tagging(marker)

    def command(
        self,
        argv: Sequence[str | Path],
        *,
        marker: str,
        variables: Mapping[str, str],
        cwd: Path | None = None,
        mounts: Sequence[Path] = (),
    ) -> list[str]:
        """Returns the whole command line that runs `argv` in the place.

        `marker` is set only inside, so that a container which the launcher starts is not taken for the job's.
        """
        paths = [word.absolute() for word in [*mounts, *argv, cwd] if isinstance(word, Path)]
        words = [self.inside(word) if isinstance(word, Path) else word for word in argv]
        if cwd:
            words = [*_IN_FOLDER, self.inside(cwd), *words]
        elif "=" in words[0]:  # env would take it for a variable
            words = [*_IN_FOLDER, ".", *words]
        settings = [f"{name}={value}" for name, value in variables.items()]
        return [*self.entry(marker, paths), "env", f"{marker}=1", *settings, *words]

    def end_inside(self, marker: str) -> None:
        """Ends the marked processes that the host cannot see or signal."""


class Prefix(Launcher):
    """Runs commands behind words of the user's, such as `taskset -c 0-7`."""

    needs: tuple[str, ...] = ("prefix",)

    def entry(self, marker: str, mounts: Sequence[Path]) -> list[str]:
        return list(self.place.prefix)

    def end_inside(self, marker: str) -> None:
        ask_engine(*self.entry(marker, ()), "sh", "-c", f"{_KILL_MARKED}; true", "sh", marker)


def _folders_to_mount(paths: Sequence[Path]) -> list[Path]:
    """Returns the folders that hold the paths and their link targets, for the shards and libraries there."""
    linked = [path.resolve() for path in paths if path.is_symlink() and not path.is_dir()]
    folders = {path if path.is_dir() else path.parent for path in [*paths, *linked]}
    return sorted(folder for folder in folders if folder.is_dir() and folder != folder.parent)


def _bind(folder: Path) -> list[str]:
    if ":" not in str(folder):
        return ["-v", f"{folder}:{folder}"]
    return ["--mount", f"type=bind,source={folder},target={folder}"]


class Podman(Prefix):
    """Runs commands in an existing container, or in a fresh one from an image."""

    needs: tuple[str, ...] = ("container", "image")
    engine = "podman"

    def prepare(self) -> str | None:
        if self.place.image:
            digest = ask_engine(self.engine, "image", "inspect", "--format", "{{.Id}}", self.place.image)
        else:
            fields = "{{.Id}} {{.Image}} {{.State.Running}}"
            state = ask_engine(
                self.engine, "container", "inspect", "--format", fields, str(self.place.container)
            )
            self.container_id, digest, running = state.split()
            if running != "true":
                self.start()
        self.image_id = "sha256:" + digest.removeprefix("sha256:")
        return self.image_id

    def start(self) -> None:
        ask_engine(self.engine, "start", str(self.place.container))

    def run_options(self) -> list[str]:
        return ["--security-opt", "label=disable"]

    def entry(self, marker: str, mounts: Sequence[Path]) -> list[str]:
        if not self.place.image:
            return [self.engine, "exec", *self.place.options, str(self.place.container)]
        # The container goes with each process, and the shaders that the warm-up compiled must not.
        shaders = state_folder("cache", "shaders", content_id(self.engine, self.place.image))
        volumes = [word for folder in _folders_to_mount([*mounts, shaders]) for word in _bind(folder)]
        volumes += [
            word for name in shader_caches.FOLDER_VARIABLES for word in ("--env", f"{name}={shaders}")
        ]
        # In lower case, the name does not make the engine's own helpers look like the job's.
        run = [self.engine, "run", "--rm", "--pull=never", "--name", marker.lower(), "--entrypoint="]
        return [*run, *self.run_options(), *volumes, *self.place.options, self.place.image]

    def end_inside(self, marker: str) -> None:
        if not self.place.image:
            super().end_inside(marker)
        elif left := ask_engine(
            self.engine, "ps", "--all", "--quiet", "--filter", f"name={marker.lower()}"
        ).split():
            ask_engine(self.engine, "rm", "--force", *self.no_grace_options(), *left)

    def no_grace_options(self) -> list[str]:
        return ["--time", "0"]


@cache
def _is_rootless(engine: str) -> bool:
    return "name=rootless" in ask_engine(engine, "info", "--format", "{{.SecurityOptions}}")


class Docker(Podman):
    engine = "docker"

    def run_options(self) -> list[str]:
        return [*super().run_options(), *self.as_this_user()]

    def as_this_user(self) -> list[str]:
        """Without these options builds belong to root. In rootless Docker it is root that is this user."""
        return [] if _is_rootless(self.engine) else ["--user", f"{os.getuid()}:{os.getgid()}"]

    def no_grace_options(self) -> list[str]:
        return []


class Toolbox(Podman):
    needs: tuple[str, ...] = ("container",)

    def start(self) -> None:
        ask_engine(*self.entry("", ()), "true")

    def inside(self, path: Path) -> str:
        # A link to an absolute path would lead into the container's own files.
        leads_away = path.is_symlink() and (path.is_dir() or path.readlink().is_absolute())
        real = path.resolve() if leads_away else path.parent.resolve() / path.name
        homes = (Path.home(), Path(pwd.getpwuid(os.getuid()).pw_dir))  # each tool mounts one of them
        return str(real) if all(real.is_relative_to(home.resolve()) for home in homes) else f"/run/host{real}"

    def entry(self, marker: str, mounts: Sequence[Path]) -> list[str]:
        return ["toolbox", "run", *self.place.options, "-c", str(self.place.container), "--", *_WITHOUT_127]


class Distrobox(Toolbox):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        chosen = os.environ.get("DBX_CONTAINER_MANAGER")
        self.engine = chosen or ("podman" if shutil.which("podman") else "docker")

    def entry(self, marker: str, mounts: Sequence[Path]) -> list[str]:
        # Some versions of `distrobox enter` pass their arguments through a shell; the engine does not.
        user = ["--user", str(os.getuid())]
        return [self.engine, "exec", *user, *self.place.options, str(self.place.container)]

    def start(self) -> None:
        ask_engine(
            "distrobox",
            "enter",
            "--no-tty",
            "--name",
            str(self.place.container),
            "--",
            "true",
            timeout_s=_FIRST_START_TIMEOUT_S,
        )


KINDS: dict[str, type[Launcher]] = {
    "host": Launcher,
    "prefix": Prefix,
    "podman": Podman,
    "docker": Docker,
    "toolbox": Toolbox,
    "distrobox": Distrobox,
}


def launcher_for(place: Place) -> Launcher:
    return KINDS[place.kind](place)
