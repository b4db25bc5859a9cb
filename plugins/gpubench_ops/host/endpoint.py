"""Where a job's server listens, so that only this machine reaches it."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.errors import BadEnvironment
from gpubench_ops.host.supervisor import Supervisor

LOOPBACK = "127.0.0.1"
_SOCKET = "server.sock"
_NETWORK = "/proc/self/ns/net"
# A socket's path has at most 107 bytes, so both ends name its folder by a descriptor. Changing to the folder would
# not do: llama.cpp's official images find their libraries through the working folder.
_WITH_FOLDER_OPEN = ("sh", "-c", 'exec 7<"$1" && shift && exec "$@"', "sh")
_SOCKET_INSIDE = f"/proc/self/fd/7/{_SOCKET}"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Endpoint:
    """A port on loopback. Without one, a socket in `folder`, for a place whose loopback is its own."""

    folder: Path
    port: int | None

    @property
    def host(self) -> str:
        """The address or path that the server binds, once `command` has started it."""
        return LOOPBACK if self.port else _SOCKET_INSIDE

    def command(self, argv: Sequence[str]) -> list[str | Path]:
        return [*argv] if self.port else [*_WITH_FOLDER_OPEN, self.folder, *argv]

    def let_us_in(self, supervisor: Supervisor) -> None:
        """The socket is the container's user's, often root's. Its private folder still keeps other users out."""
        supervisor.ask(["chmod", "a+w", self.folder / _SOCKET], "socket").raise_if_interrupted()

    def connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_INET if self.port else socket.AF_UNIX)
        folder = os.open(self.folder, os.O_PATH)
        try:
            if self.port:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.connect((LOOPBACK, self.port) if self.port else f"/proc/self/fd/{folder}/{_SOCKET}")
        except OSError:
            connection.close()
            raise
        finally:
            os.close(folder)
        return connection


def endpoint_in(supervisor: Supervisor, folder: Path) -> Endpoint:
    """Asks the place which network it is in, since a prefix or an engine's own config may choose that."""
    script = f'ls -l {_NETWORK}; if [ -w "$1" ]; then echo writable; fi'
    answer = supervisor.script_output(script, folder, label="network")
    if str(Path(_NETWORK).readlink()) in answer:
        return Endpoint(folder, free_port())
    if "writable" not in answer:
        raise BadEnvironment(
            f"the environment has a network of its own, and cannot make the server's socket in {folder}:"
            " mount $GPUBENCH_HOME at the same path, and have it run as root or as you"
        )
    return Endpoint(folder, None)
