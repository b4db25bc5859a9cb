"""Where a job's server listens, so that only this machine reaches it."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

LOOPBACK = "127.0.0.1"
SOCKET_NAME = "server.sock"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Endpoint:
    """A port on loopback. Without one, a socket in `folder`, for a container whose loopback is its own."""

    folder: Path
    port: int | None

    def connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_INET if self.port else socket.AF_UNIX)
        folder = os.open(self.folder, os.O_PATH)
        try:
            if self.port:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A socket's path has at most 107 bytes, and the folder's alone may have more.
            connection.connect(
                (LOOPBACK, self.port) if self.port else f"/proc/self/fd/{folder}/{SOCKET_NAME}"
            )
        except OSError:
            connection.close()
            raise
        finally:
            os.close(folder)
        return connection
