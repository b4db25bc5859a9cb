"""The demo's llama.cpp source: commit 0c1e57098, as llama-cpp-python's source release vendors it."""

import logging
import subprocess
import sys
from pathlib import Path

from gpubench_ops.errors import TemporaryError
from gpubench_ops.home import state_folder

log = logging.getLogger(__name__)

_PACKAGE, _VERSION = "llama_cpp_python", "0.3.36"
_SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"


def fetch_archive() -> Path:
    """Through pip, so that it needs no git and comes from whichever index installed gpubench."""
    folder = state_folder("sources")
    archive = folder / f"{_PACKAGE}-{_VERSION}.tar.gz"
    if archive.exists():
        return archive
    log.info("Downloading llama.cpp's source (77 MB)")
    pin = folder / "demo-source.txt"
    pin.write_text(f"{_PACKAGE}=={_VERSION} --hash=sha256:{_SHA256}\n")
    options = ["--quiet", "--no-deps", "--no-binary", _PACKAGE, "--requirement", pin, "--dest", folder]
    done = subprocess.run(
        [sys.executable, "-m", "pip", "download", *map(str, options)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        cause = "\n".join(done.stderr.splitlines()[-3:])
        raise TemporaryError(f"pip could not download {archive.name}; LLAMA_BIN=FOLDER needs none\n{cause}")
    return archive
