"""Shows that a value changed without giving it away. With no key, a weak password could be guessed from its hash."""

import hmac
import os
from contextlib import suppress

from gpubench_ops.filelock import lock
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.host.secrets import without_password
from gpubench_ops.records.hidden import HIDDEN, is_hidden

KEY_FILE = "secret.key"
_KEY_BYTES = 32


def _key() -> bytes:
    """Returns this state folder's key. It is in no warehouse or backup, and one that is lost is simply made anew."""
    path = state_folder() / KEY_FILE
    with suppress(FileNotFoundError):
        if len(key := path.read_bytes()) == _KEY_BYTES:
            return key
    with lock(path.with_name(".key.lock")):
        if not path.exists() or path.stat().st_size != _KEY_BYTES:
            write_atomically(path, os.urandom(_KEY_BYTES), mode=0o600)
        return path.read_bytes()


def keyed_hash(value: str) -> str:
    if value.startswith(HIDDEN) and is_hidden(value):
        return value
    # Earlier releases stored a URL without its password, and that must hash alike.
    key, message = _key(), without_password(value).encode(errors="replace")
    return (
        f"{HIDDEN}{hmac.digest(key, b'', 'sha256').hex()[:6]}-{hmac.digest(key, message, 'sha256').hex()[:8]}"
    )
